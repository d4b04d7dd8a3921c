// The page draws what GET /thread says, and what it has yet to tell the server. It keeps no history of its own.
import { itemsOf } from "./items.js";

const $ = (selector) => document.querySelector(selector);
const PATIENCE = 15_000, WHILE_WORKING = 80, WHILE_IDLE = 1000;

let thread = { runs: [], uncertain: [] };
const unsent = new Map();  // The items of messages that the thread doesn't have yet.
const requests = new Map();  // By an item's id: "sending", or "failed" until it is tried again.
let lastRequest = Promise.resolve(), readNow = () => {};

// Reading. One request is open at a time, so that an old state never replaces a newer one.

async function keepReading() {
  for (;;) {
    const woken = new Promise((wake) => readNow = wake);
    const fresh = await fetch("thread", { signal: AbortSignal.timeout(PATIENCE) })
      .then((response) => response.ok ? response.json() : null).catch(() => null);
    $("#offline").hidden = fresh !== null;
    thread = fresh ?? thread;
    draw();
    const working = fresh?.runs.some((run) => !run.summary && !run.interrupts.length);
    await Promise.race([woken, new Promise((wake) => setTimeout(wake, working ? WHILE_WORKING : WHILE_IDLE))]);
  }
}

// Telling. Requests go out in order, and each is safe to repeat, since it keeps its runId.

function tell(id, { path, body }) {
  requests.set(id, "sending");
  draw();
  lastRequest = lastRequest.then(async () => {
    const response = await fetch(path, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ threadId: "support", ...body }),
      signal: AbortSignal.timeout(PATIENCE),
    }).catch(() => null);
    response?.body?.cancel().catch(() => {});  // The thread has all that this stream would say.
    response?.ok ? requests.delete(id) : requests.set(id, "failed");
    readNow();
  });
}

function send(text) {
  const id = crypto.randomUUID(), messages = [{ id, role: "user", content: text }];
  const again = { label: "Send again", path: "agent", body: { runId: id, messages } };
  unsent.set(id, { id, look: "user unsent", text, again });
  tell(id, again);
  $("#log").scrollTop = $("#log").scrollHeight;
}

// Drawing

function draw() {
  const items = itemsOf(thread);
  items.forEach(({ id }) => unsent.delete(id));
  drawLog([...items, ...unsent.values()].map(withRequest));
  const live = unsent.size > 0 || thread.runs.some((run) => !run.summary || run.interrupts.length);
  if (!live) requests.delete("stop");
  $("#stop").disabled = !live || requests.get("stop") === "sending";
  $("#not-stopped").hidden = requests.get("stop") !== "failed";
  drawStates(thread.runs.at(-1)?.states.map(({ state }) => state) ?? []);
}

function withRequest(item) {
  const request = requests.get(item.id), failed = request === "failed";
  const buttons = item.buttons ?? (failed && item.again ? [item.again] : []);
  return { ...item, buttons, sending: request === "sending", failed: failed && buttons.length > 0 };
}

/** Replaces only what has changed, and follows the end only for a reader who was there. */
function drawLog(items) {
  const log = $("#log"), wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 4;
  items.forEach((item, index) => {
    const old = log.children[index], drawn = JSON.stringify(item);
    if (old?.drawn === drawn) return;
    const node = Object.assign(nodeOf(item), { drawn });
    old ? old.replaceWith(node) : log.append(node);
  });
  while (log.children.length > items.length) log.lastChild.remove();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

function nodeOf({ id, look, title, text, buttons, sending, failed }) {
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const node = make("div", { className: look });
  if (title) node.append(make("b", { textContent: title }), make("br"));
  node.append(text);
  if (failed) node.append(make("p", { className: "trouble", textContent: "That didn't get through. Try it again." }));
  else if (buttons.length) node.append(make("br"));
  for (const button of buttons) {
    node.append(make("button", { textContent: button.label, disabled: sending, onclick: () => tell(id, button) }));
  }
  return node;
}

function drawStates(states) {
  const before = $("#diagram .current"), ids = states.map((state) => `run-${state}`);
  for (const node of document.querySelectorAll("#diagram .state")) {
    node.classList.toggle("visited", ids.includes(node.id));
    node.classList.toggle("current", node.id === ids.at(-1));
  }
  const current = $("#diagram .current");
  if (!current || current === before) return;
  $("#state").textContent = states.at(-1);
  const above = current.getBoundingClientRect().top - $("#diagram").getBoundingClientRect().top;
  $("#diagram").scrollBy({ top: above - $("#diagram").clientHeight / 2, behavior: "smooth" });
}

$("#stop").onclick = () => tell("stop", { path: "stop" });
$("form").onsubmit = (event) => {
  event.preventDefault();
  send($("input").value);
  $("input").value = "";
};
document.querySelectorAll("nav button").forEach((button) => button.onclick = () => send(button.value));
keepReading();
