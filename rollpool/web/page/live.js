// The start of the live page, which asks the broker for what is new.

import { fill, h } from "./dom.js";
import { count } from "./format.js";
import { adjust, place } from "./place.js";
import { isOpen, measureRows } from "./rows.js";
import { Shell } from "./shell.js";
import { note } from "./widgets.js";

const POLL_MS = 1000;
const PATIENCE_MS = 30_000;
// The browser may share its cores with the pool, so it rests this many times as long as it works.
const REST_FACTOR = 100;
const LONGEST_REST_MS = 5000;
const MOST_ORDINARY = 5000;
const MOST_TROUBLED = 500;

let liveState = null;
let feed = { epoch: "", cursor: 0 };
let ordinary = [];
let troubled = [];
let paused = false;
let polling = false;
let timer = null;
const liveShell = new Shell(() => liveState);

class Refused extends Error {}

async function ask(path, query) {
  const token = sessionStorage.getItem("token");
  const reply = await fetch(`${path}?${new URLSearchParams(query)}`, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  if (reply.status === 401 || reply.status === 403) throw new Refused(await reply.text());
  if (!reply.ok) throw new Error(await reply.text());
  return reply.status === 204 ? null : reply.json();
}

async function readLive(row, known) {
  return (await ask("page/trace", { key: row.key, known: known?.revision ?? "" })) ?? known;
}

function absorb(news) {
  if (news.epoch !== feed.epoch) [ordinary, troubled] = [[], []];
  feed = news;
  const ended = news.rows.filter((row) => !isOpen(row));
  const isTroubled = (row) => row.status === "error" || row.attempts > 1;
  ordinary = [...ordinary, ...ended.filter((row) => !isTroubled(row))].slice(-MOST_ORDINARY);
  troubled = [...troubled, ...ended.filter(isTroubled)].slice(-MOST_TROUBLED);
  const rows = [...troubled, ...ordinary, ...news.rows.filter(isOpen)];
  measureRows(rows, news.now);
  const { status, pace, totals } = news;
  const whole = totals.ended + status.in_flight;
  const dropped = ordinary.length === MOST_ORDINARY ? ordinary[0].end : undefined;
  liveState = {
    ...news,
    rows,
    title: location.host,
    read: readLive,
    live: { status, pace },
    since: Math.max(news.points[0]?.at - 1 || 0, dropped ?? 0),
    sampling: rows.length < whole && `Showing ${count(rows.length)} of ${count(whole)} rollouts.`,
  };
}

function showLink(kind, label) {
  const click = () => ((paused = !paused), poll());
  const button = h("button", { click }, paused ? "Resume" : "Pause");
  if (liveShell.corner.dataset.shown === kind + paused) return;
  liveShell.corner.dataset.shown = kind + paused;
  fill(liveShell.corner, h("span.link", { "data-kind": kind, role: "status" }, label), button);
}

function askForToken(advice) {
  const input = h("input", { type: "password", "aria-label": "Token", pattern: "[ -~]+" });
  const submit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", input.value.trim());
    poll();
  };
  const tried = sessionStorage.getItem("token");
  liveState = null;
  liveShell.say(
    h("h2", tried ? "That token was refused" : "This pool needs a token"),
    h("form.filters", { submit }, input, h("button", "Open")),
    note(advice),
  );
  input.focus();
}

async function poll() {
  clearTimeout(timer);
  if (paused || (document.hidden && liveState)) return showLink("paused", "Paused");
  if (polling) return; // Two answers to one cursor would bring the same rows twice.
  polling = true;
  let rest = POLL_MS;
  try {
    const { epoch, cursor } = feed;
    const news = await ask("page/state", { epoch, cursor, range: place().range ?? "" });
    const began = performance.now();
    absorb(news);
    liveShell.show(false);
    showLink(...(paused ? ["paused", "Paused"] : ["live", "Live"]));
    rest = Math.min(Math.max(rest, (performance.now() - began) * REST_FACTOR), LONGEST_REST_MS);
  } catch (error) {
    if (error instanceof Refused) return askForToken(error.message);
    showLink("away", "The broker does not answer");
    console.warn(error);
  } finally {
    polling = false;
  }
  timer = setTimeout(poll, rest);
}

// A fragment never reaches a server or its logs. It is taken out of the address all the same.
function takeToken() {
  if (!place().token) return;
  sessionStorage.setItem("token", place().token);
  adjust({ token: "" });
}

takeToken();
addEventListener("hashchange", () => (takeToken(), poll()));
document.addEventListener("visibilitychange", poll);
poll();
