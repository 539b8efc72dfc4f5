"use strict";

const images = document.getElementById("images")?.content.children;
// Maps each row whose proof is open to the row that displays the proof.
const proofRows = new Map();

function sortBy(heading) {
  const table = heading.closest("table");
  const descending = heading.getAttribute("aria-sort") === "ascending";
  for (const other of table.tHead.rows[0].cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const body = table.tBodies[0];
  const rank = (row) => row.cells[heading.cellIndex].dataset.rank * (descending ? -1 : 1);
  const rows = [...body.rows].filter((row) => !row.classList.contains("proof"));
  rows.sort((a, b) => rank(a) - rank(b));
  body.append(...rows.flatMap((row) => (proofRows.has(row) ? [row, proofRows.get(row)] : [row])));
}

function toggleProof(button) {
  const row = button.closest("tr");
  button.setAttribute("aria-expanded", !proofRows.has(row));
  if (proofRows.has(row)) {
    proofRows.get(row).remove();
    proofRows.delete(row);
    return;
  }
  const proofRow = document.createElement("tr");
  const cell = proofRow.insertCell();
  proofRow.className = "proof";
  cell.className = "ndl-proof";
  cell.colSpan = row.cells.length;
  cell.append(button.nextElementSibling.content.cloneNode(true));
  for (const image of cell.querySelectorAll("img")) image.src = images[image.dataset.image].src;
  row.after(proofRow);
  proofRows.set(row, proofRow);
}

// Shows the rows whose cells contain every word of `text`, ignoring case.
function filterRows(text) {
  const normalize = (string) => string.normalize("NFKC").toLowerCase();
  const words = normalize(text).split(/\s+/).filter(Boolean);
  for (const section of document.querySelectorAll("section:has(tbody)")) {
    const rows = [...section.querySelector("tbody").rows].filter((row) => !row.classList.contains("proof"));
    for (const row of rows) {
      const cells = [...row.querySelectorAll(":scope > [data-rank]")];
      const content = normalize(cells.map((cell) => `${cell.textContent} ${cell.title}`).join(" "));
      row.hidden = !words.every((word) => content.includes(word));
    }
    const matchCount = rows.filter((row) => !row.hidden).length;
    section.querySelector("output").value = words.length ? `${matchCount} of ${rows.length} shown` : "";
  }
}

document.getElementById("filter")?.addEventListener("input", ({ target }) => filterRows(target.value));
document.addEventListener("click", ({ target }) => {
  if (target.closest("th")) sortBy(target.closest("th"));
  else if (target.matches(".why button")) toggleProof(target);
});
