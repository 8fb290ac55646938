// Shows a schedule's next three times as one types. The server works them out, with the code that will fire them.

const notice = document.getElementById("next-times");
const inputs = ["cron", "time_zone", "window"].map((name) => document.getElementById(`id_${name}`));
let asked = 0;

async function showTimes() {
  const mine = ++asked;
  const query = new URLSearchParams(inputs.map((input) => [input.name, input.value]));
  const answer = await fetch(`${notice.dataset.url}?${query}`)
    .then((response) => response.json())
    .catch(() => ({ error: "The console does not answer, so the next times cannot be shown." }));
  if (mine !== asked) return;
  notice.textContent = answer.error ?? `${answer.words}. Next: ${answer.times.join(" · ")}`;
  notice.classList.toggle("warning", "error" in answer);
  notice.hidden = false;
}

for (const input of inputs) input.addEventListener("input", showTimes);
showTimes();
