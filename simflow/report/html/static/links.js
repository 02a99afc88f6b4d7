// A link to a folded run opens it.
"use strict";

function unfold(hash) {
  document.getElementById(hash.slice(1))?.setAttribute("open", "");
}

addEventListener("click", ({ target }) => unfold(target.closest("a")?.hash ?? ""));
addEventListener("hashchange", () => unfold(location.hash));
unfold(location.hash);
