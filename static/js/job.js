// The page of runs, a study, a choice, a what-if or a connection test: draws what is stored, and follows the job while it is active.

import { drawDistributions } from "./distribution.js";
import { drawFrontier } from "./frontier.js";
import { followEvents } from "./live.js";
import { drawServerMetrics } from "./server_metrics.js";
import { drawStudy } from "./study.js";
import { drawSweep } from "./sweep.js";
import { Timeline } from "./timeline.js";
import { drawWhatIf } from "./what_if.js";

const byId = (id) => document.getElementById(id);
const settings = byId("chart-data") && JSON.parse(byId("chart-data").textContent);
const timeline = byId("timeline") && new Timeline(byId("timeline"), settings, { isLive: Boolean(byId("live")) });
let latestFetch = 0;
let countdown;
let loadedTrial;

const trialPoints = () => JSON.parse(byId("trial-points")?.textContent ?? "[]");

// What the reader has ticked or unfolded stays so.
async function refreshParts() {
  const thisFetch = ++latestFetch;
  const response = await fetch(byId("trials").dataset.url);
  const fetched = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok || response.redirected || thisFetch !== latestFetch) return;
  const [open, ticked] = ["details[id][open]", "input[id]:checked"].map((each) => [...byId("trials").querySelectorAll(each)]);
  const focused = document.activeElement.id;
  for (const id of ["standing", "source"]) byId(id)?.replaceWith(fetched.getElementById(id) ?? "");
  byId("trials").replaceChildren(...fetched.body.childNodes);
  for (const { id } of open) byId(id)?.setAttribute("open", "");
  for (const { id } of ticked) byId(id)?.setAttribute("checked", "");
  byId(focused)?.focus({ preventScroll: true });
  document.dispatchEvent(new CustomEvent("refreshed"));
  timeline?.show({ trials: trialPoints() });
}

// The budget also runs during a restart, when no event comes.
function countDownFrom(leftS) {
  const endsAt = Date.now() + leftS * 1000;
  const show = () => {
    const seconds = Math.max(Math.round((endsAt - Date.now()) / 1000), 0);
    byId("time-left").textContent = `${seconds < 60 ? "" : `${Math.floor(seconds / 60)} min `}${seconds % 60} s left`;
    if (byId("budget")) byId("budget").value = byId("budget").max - seconds;
  };
  clearInterval(countdown);
  countdown = setInterval(show, 1000);
  show();
}

function showProgress({ text, share }) {
  byId("phase").textContent = text;
  Object.assign(byId("share"), { hidden: share === undefined, value: share ?? 0 });
}

function onEvents(events) {
  if (events.at(-1).kind === "end") return location.reload();
  const progress = events.findLast((event) => ["phase", "progress"].includes(event.kind));
  if (progress) showProgress(progress.data);
  if (progress) document.title = document.title.replace(/^queued/, "running");
  const trial = events.findLast((event) => event.kind === "trial");
  if (trial) byId("why").textContent = trial.data.why;
  const clock = events.findLast((event) => "left_s" in event.data);
  // A start sends no events for minutes, so a page that opens during one gets an old clock.
  const running = clock?.kind === "trial" && settings?.running;
  const ageS = running?.number && running.number === clock.data.number ? running.age_s : 0;
  if (clock) countDownFrom(clock.data.left_s - ageS);
  if (clock && settings) settings.running = null;
  timeline?.show({ events, ageS });
  // The knobs that a trial leaves alone are known only once its load has begun.
  const loaded = events.findLast((event) => event.kind === "tick")?.data.trial ?? loadedTrial;
  if (byId("trials") && (loaded !== loadedTrial || events.some((event) => ["trial", "standing"].includes(event.kind)))) refreshParts();
  loadedTrial = loaded;
}

timeline?.show({ events: settings.events ?? settings.timeline?.map((data) => ({ kind: "tick", data })), trials: trialPoints() });
if (byId("distribution")) drawDistributions(byId("distribution"), settings);
if (byId("server-charts")) drawServerMetrics(byId("server-charts"), settings.server);
byId("study-charts")?.parentElement.addEventListener("toggle", () => drawStudy(byId("study-charts"), settings, trialPoints()), { once: true });
if (byId("frontier")) drawFrontier(byId("frontier"), settings);
if (byId("sweep")) drawSweep(byId("sweep"), settings);
if (byId("what-if-charts")) drawWhatIf(byId("what-if-charts"), settings);
if (byId("live")) {
  followEvents(byId("live").dataset.stream, { onEvents, onConnection: (open) => (byId("offline").hidden = open) });
}
