// Once all jobs have stopped, nothing writes this page again. So the reader's clock tells which have become overdue.
"use strict";

const overdue = [...document.querySelectorAll("[data-due]")].filter((row) => new Date(row.dataset.due) < new Date());

/** Return the part's badge, if it said PASS and now says OVERDUE. */
function markOverdue(part) {
  const badge = part.querySelector(".verdict.pass");
  return badge && Object.assign(badge, { className: "verdict overdue", textContent: "OVERDUE" });
}

if (overdue.length) {
  const header = document.querySelector("header");
  const textContent = `No night has come when it was due for: ${overdue.map((row) => row.dataset.job).join(", ")}.`;
  Object.assign(document.getElementById("stale"), { hidden: false, textContent });
  document.getElementById("tally").hidden = true;
  overdue.forEach(markOverdue);
  if (markOverdue(header)) {
    header.className = "overdue";
    document.getElementById("headline").textContent = "nights have stopped since this page was written";
    document.title = document.title.replace("PASS", "OVERDUE");
  }
}
document.body.dataset.drawn = "true";
