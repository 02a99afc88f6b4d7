// A sweep's table: sorts and filters all the cases, and draws one page of them.
"use strict";

(function () {
  const section = document.getElementById("cases");
  if (!section) return;
  const PAGE_ROWS = 100;
  const columns = JSON.parse(section.querySelector("script").textContent);
  const [previous, next] = section.querySelectorAll(".pager button");
  const filter = section.querySelector("input");
  const numbers = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
  const all = columns[0].cells.map((_, row) => row);
  let sorted = all, shown = all, first = 0;

  function textOf({ cells, texts }, row) {
    const cell = cells[row];
    if (cell === null) return "";
    if (texts) return texts[cell];
    return Number.isInteger(cell) ? String(cell) : numbers.format(cell);
  }

  // Text goes by its rank, in which tp2 comes before tp10. Empty cells are always last.
  function sortBy({ cells, texts }, sign) {
    const { compare } = new Intl.Collator("en", { numeric: true });
    const rank = new Map(texts?.slice().sort(compare).map((text, index) => [text, index]));
    const keys = cells.map((cell) =>
      cell === null ? Infinity : sign * (texts ? rank.get(texts[cell]) : cell));
    sorted = all.slice().sort((a, b) => (keys[a] === keys[b] ? a - b : keys[a] - keys[b]));
  }

  // `name=value` is for one column. Any other word may be in any text.
  function testOf(word) {
    const [name, value] = word.split(/=(.*)/);
    const named = columns.find((column) => column.name === name);
    if (named && value !== undefined) return (row) => textOf(named, row).toLowerCase() === value;
    const found = columns
      .filter(({ texts }) => texts)
      .map(({ cells, texts }) => [cells, texts.map((text) => text.toLowerCase().includes(word))]);
    return (row) => found.some(([cells, has]) => has[cells[row]]);
  }

  function select() {
    const tests = filter.value.toLowerCase().split(/\s+/).filter(Boolean).map(testOf);
    shown = sorted.filter((row) => tests.every((test) => test(row)));
    turnTo(0);
  }

  function turnTo(start) {
    first = start;
    const body = document.createElement("tbody");
    for (const row of shown.slice(first, first + PAGE_ROWS)) {
      const line = body.insertRow();
      for (const column of columns) {
        const cell = line.insertCell();
        cell.textContent = textOf(column, row);
        if (column.texts) Object.assign(cell, { className: "text", title: cell.textContent });
      }
    }
    const count = (number) => number.toLocaleString("en");
    const range = `${count(first + 1)} to ${count(first + body.rows.length)} of ${count(shown.length)}`;
    section.querySelector("output").textContent = shown.length ? range : "No case matches";
    section.querySelector("tbody").replaceWith(body);
    section.querySelector(".scroll").scrollTop = 0;
    previous.disabled = first === 0;
    next.disabled = first + PAGE_ROWS >= shown.length;
  }

  const headings = section.querySelectorAll("th");
  headings.forEach((heading, index) => heading.addEventListener("click", () => {
    const rises = heading.getAttribute("aria-sort") !== "ascending";
    headings.forEach((each) => each.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", rises ? "ascending" : "descending");
    sortBy(columns[index], rises ? 1 : -1);
    select();
  }));
  filter.addEventListener("input", select);
  previous.addEventListener("click", () => turnTo(first - PAGE_ROWS));
  next.addEventListener("click", () => turnTo(first + PAGE_ROWS));
  select();
})();
