// Draws each .plot from the JSON after it, once it is near the screen.
"use strict";

const MARGIN_PX = { l: 72, r: 16, t: 32, b: 90 };
const LABEL_CHARACTER_PX = 6.2;
const LABEL_LINE_PX = 10;
const AXIS = { fixedrange: true, gridcolor: "#e3e6ea", linecolor: "#9ca3af", showline: true };

function bandShade({ left, right }) {
  return {
    type: "rect", layer: "below", xref: "paper", yref: "paper",
    x0: left, x1: right, y0: 0, y1: 1,
    fillcolor: "rgba(100,116,139,0.11)", line: { width: 0 },
  };
}

// Above its band if it fits there, and else upright inside it.
function bandLabel({ label, left, right }, plotWidthPx) {
  const widthPx = (right - left) * plotWidthPx;
  const words = label.split(" ");
  const fits = (text) => text.length * LABEL_CHARACTER_PX <= widthPx;
  const above = words.every(fits);
  return {
    text: above && !fits(label) ? words.join("<br>") : label,
    visible: widthPx >= LABEL_LINE_PX - 2,
    textangle: above ? 0 : -90,
    xref: "paper", yref: "paper", x: (left + right) / 2, y: 1,
    xanchor: "center", yanchor: above ? "bottom" : "top",
    showarrow: false, font: { size: above ? 11 : LABEL_LINE_PX, color: "#4b5563" },
  };
}

function draw(plot) {
  const width = plot.clientWidth;
  if (!width || width === plot.layout?.width) return;
  const { data, layout, hover, bands = [] } = JSON.parse(plot.nextElementSibling.textContent);
  const zooms = layout.dragmode === "zoom";
  Plotly.react(
    plot,
    data.map((trace) => ({ hoverinfo: "text", hovertext: hover, ...trace })),
    {
      width,
      height: plot.clientHeight,
      margin: MARGIN_PX,
      font: { family: getComputedStyle(plot).fontFamily, size: 12, color: "#1f2937" },
      showlegend: true,
      legend: { orientation: "h", traceorder: "normal", x: 0, yref: "container", y: 0, yanchor: "bottom" },
      hovermode: "closest",
      hoverdistance: 40,
      hoverlabel: { bgcolor: "white", align: "left" },
      dragmode: false,
      shapes: bands.filter((_, index) => index % 2).map(bandShade),
      annotations: bands.map((band) => bandLabel(band, width - MARGIN_PX.l - MARGIN_PX.r)),
      ...layout,
      xaxis: { ...AXIS, tickangle: 0, zeroline: false, ...layout.xaxis },
      yaxis: { ...AXIS, automargin: true, ...layout.yaxis },
    },
    {
      displaylogo: false,
      displayModeBar: zooms,
      modeBarButtons: [["zoom2d", "pan2d", "resetScale2d"]],
      showTips: false,
    },
  );
}

const plots = document.querySelectorAll(".plot");
const onResize = new ResizeObserver((entries) => entries.forEach(({ target }) => draw(target)));
// Observing a size reports it at once, which draws the plot for the first time.
const onApproach = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting) onResize.observe(target);
      else onResize.unobserve(target);
    }
  },
  { rootMargin: "400px" },
);
plots.forEach((plot) => onApproach.observe(plot));
addEventListener("beforeprint", () => {
  for (const plot of plots) if (!plot.closest("details:not([open])")) draw(plot);
});
