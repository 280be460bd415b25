// Ticks or clears every run of the list.
document.addEventListener("change", ({ target }) => {
  if (target.id === "select-all") target.form.querySelectorAll("[name=run]").forEach((box) => (box.checked = target.checked));
});

// What has been done is said once, and not again after a reload or a later refresh.
const address = new URL(location.href);
if (address.searchParams.has("done")) {
  address.searchParams.delete("done");
  setTimeout(() => history.replaceState(null, "", address), 10000);
}
