"use strict";
const { items, layouts, formulaPattern, suffix } = JSON.parse(document.querySelector("main").dataset.review);
const cards = [...document.querySelectorAll("section")];
const getControls = (card) => [...card.querySelectorAll("select, input")];
let hasUnsavedChanges = false;

function resetCard(card) {
  const { answer, options } = items[cards.indexOf(card)];
  getControls(card).forEach((control, index) => {
    if (control.options) control.selectedIndex = options[index].indexOf(answer[index]);
    else control.value = answer[index];
  });
  setChecked(card, false);
}

function setChecked(card, isChecked) {
  card.classList.toggle("checked", isChecked && getControls(card).every((control) => control.selectedIndex !== -1));
  const count = document.querySelectorAll(".checked").length;
  document.querySelector("#progress").textContent = `${count} of ${cards.length} checked.`;
  hasUnsavedChanges = count > 0;
}

function exportRows() {
  const quoteCell = (text) => `"${text.replaceAll('"', '""')}"`;
  const formula = new RegExp(`^(?:${formulaPattern})`);
  for (const [name, { headings, order, isText }] of Object.entries(layouts)) {
    const rows = cards.flatMap((card, cardIndex) => {
      const item = items[cardIndex];
      if (item.name !== name || !card.classList.contains("checked")) return [];
      const answer = getControls(card).map((control, index) => item.options[index][control.selectedIndex] ?? control.value);
      const cells = [...item.inputs, ...answer].map((cell, index) => (isText[index] && formula.test(cell) ? "'" : "") + cell);
      return [order.map((index) => cells[index])];
    });
    if (!rows.length) continue;
    const text = [headings, ...rows].map((row) => row.map(quoteCell).join(",") + "\n").join("");
    const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
    Object.assign(document.createElement("a"), { href, download: `${name}_${suffix}.csv` }).click();
  }
  hasUnsavedChanges = false;
}

function handleKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || !cards.length) return;
  if (event.target.matches("button") && ["Enter", " "].includes(event.key)) return;
  const card = event.target.closest("section") ?? cards[0];
  const index = cards.indexOf(card), [control] = getControls(card), [options] = items[index].options;
  const moveFocus = (offset) => (cards[index + offset] ?? card).focus();
  const choice = /^[1-9]$/.test(event.key) ? event.key - 1 : options.indexOf({ y: "true", n: "false" }[event.key]);
  if (event.key === "Enter") (setChecked(card, true), moveFocus(1));
  else if (event.key === "Escape") card.focus();
  else if (event.target.matches("select, input")) return;
  else if (choice >= 0 && choice < options.length) {
    control.selectedIndex = choice;
    setChecked(card, true);
    moveFocus(getControls(card).length === 1 ? 1 : 0);
  } else if (["j", "ArrowDown"].includes(event.key)) moveFocus(1);
  else if (["k", "ArrowUp"].includes(event.key)) moveFocus(-1);
  else if (event.key === "/") (control.focus(), control.select?.());
  else if (event.key === "u") resetCard(card);
  else if (event.key === "e") exportRows();
  else return;
  event.preventDefault();
}

cards.forEach(resetCard);
cards[0]?.focus();
document.addEventListener("keydown", handleKey);
document.addEventListener("change", (event) => setChecked(event.target.closest("section"), true));
document.querySelector("#export").addEventListener("click", exportRows);
addEventListener("beforeunload", (event) => hasUnsavedChanges && event.preventDefault());
