// Fetches the page again every few seconds, and less often if it is slow to make.
const main = document.querySelector("main[data-live]");
let shown = null;
let edited = false;

function inUse() {
  return document.hidden || edited || main.querySelector(":is(input, select):focus") || !getSelection().isCollapsed;
}

async function refresh() {
  const began = performance.now();
  document.getElementById("paused").hidden = !inUse();
  if (!inUse()) {
    const response = await fetch(location.href, { redirect: "error" }).catch(() => null);
    const text = response?.ok ? await response.text().catch(() => null) : null;
    document.getElementById("offline").hidden = text !== null;
    if (text !== null && text !== shown && !inUse()) {
      const scrolled = [...main.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
      main.replaceChildren(...new DOMParser().parseFromString(text, "text/html").querySelector("main").childNodes);
      main.querySelectorAll(".scroll").forEach((box, place) => (box.scrollLeft = scrolled[place] ?? 0));
      shown = text;
    }
  }
  setTimeout(refresh, Math.max(2000, 5 * (performance.now() - began)));
}

if (main) {
  main.addEventListener("input", () => (edited = true));
  setTimeout(refresh, 2000);
}
