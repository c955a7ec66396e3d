const search = document.querySelector("input");
const buttons = [...document.querySelectorAll("button")];
const columns = [...document.querySelectorAll("#columns tbody")].map((body) => ({
  body,
  name: body.querySelector("th span").textContent.toLowerCase(),
  categories: [...body.querySelectorAll("[data-kind]")].map((row) => row.dataset.kind),
}));

function filterColumns() {
  const text = search.value.toLowerCase();
  const selectedCategories = buttons
    .filter((button) => button.ariaPressed === "true")
    .map((button) => button.dataset.kind);
  let visibleCount = 0;
  for (const { body, name, categories } of columns) {
    const hasWarning =
      !selectedCategories.length ||
      categories.some((category) => selectedCategories.includes(category));
    body.hidden = !(hasWarning && name.includes(text));
    visibleCount += !body.hidden;
  }
  document.querySelector("output").value =
    visibleCount < columns.length ? `${visibleCount} of ${columns.length} columns` : "";
}

search.addEventListener("input", filterColumns);
for (const button of buttons) {
  button.addEventListener("click", () => {
    button.ariaPressed = String(button.ariaPressed !== "true");
    filterColumns();
  });
}
