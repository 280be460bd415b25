// Fetches the page again every few seconds, and less often if it is slow to make.
const main = document.querySelector("main[data-live]");
let edited = false;

function inUse() {
  const inField = main.querySelector(":is(input:not([type=checkbox]), select, textarea):focus");
  return document.hidden || edited || inField || main.querySelector("[name=run]:checked") || !getSelection().isCollapsed;
}

function isSame(old, fresh) {
  // Not `id`, which for a form is its field of that name.
  return old.nodeName === fresh.nodeName && old.getAttribute?.("id") === fresh.getAttribute?.("id");
}

// Changes a node in place, so that the focus, what is unfolded and what is scrolled all stay.
// A node with an id is only ever made into one with that id, so the focus cannot pass to another run's button.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  const unused = [...old.childNodes];
  const children = [...fresh.childNodes].map((child) => {
    const place = unused.findIndex((one) => isSame(one, child));
    if (place < 0) return child;
    const [kept] = unused.splice(place, 1);
    morph(kept, child);
    return kept;
  });
  unused.forEach((child) => child.remove());
  children.forEach((child, place) => {
    if (old.childNodes[place] !== child) old.insertBefore(child, old.childNodes[place] ?? null);
  });
}

async function refresh() {
  const began = performance.now();
  document.getElementById("paused").hidden = !inUse();
  if (!inUse()) {
    const response = await fetch(location.href, { redirect: "error" }).catch(() => null);
    const text = response?.ok ? await response.text().catch(() => null) : null;
    document.getElementById("offline").hidden = text !== null;
    if (text !== null && !inUse()) {
      const focused = document.activeElement;
      morph(main, new DOMParser().parseFromString(text, "text/html").querySelector("main"));
      // Moving a node takes the focus from it.
      if (document.activeElement !== focused) focused.focus({ preventScroll: true });
    }
  }
  setTimeout(refresh, Math.max(2000, 5 * (performance.now() - began)));
}

if (main) {
  main.addEventListener("input", ({ target }) => (edited ||= target.form?.id !== "selection"));
  setTimeout(refresh, 2000);
}
