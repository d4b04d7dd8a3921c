// Turns the server's state of a thread into the items of the log. It remembers nothing, so a reload loses nothing.
//
// An item is { id, look, title?, text, buttons? }, and a button is { label, path, body }.

const WHY_IT_STOPPED = {
  stop: "You stopped this.",
  superseded: "Your next message took over from here.",
  shutdown: "The server shut down before this was finished.",
  deadline: "This took too long, so it was stopped.",
  max_turns: "This took too many steps, so it was stopped.",
  escalate: "This stopped, because a refund has not been settled.",
};

export function itemsOf(thread) {
  const shown = new Set(thread.runs.flatMap((run) => Object.values(run.calls).map((call) => call.key)));
  const older = thread.uncertain.filter(({ key }) => !shown.has(key));
  return [
    ...older.map(({ key, subject }) => ({ id: key, title: `Refund for ${subject}`, ...doubt(key) })),
    ...thread.runs.flatMap((run) => [...run.messages.flatMap((message) => said(message, run)), ...ending(run)]),
  ];
}

function said({ id, role, content, toolCalls = [], metadata }, run) {
  if (role === "tool") return [];
  const look = metadata?.agentfsm?.incomplete ? `${role} incomplete` : role;
  const refunds = toolCalls.filter((call) => call.function.name === "refund").map((call) => refund(call, run));
  return content ? [{ id, look, text: content }, ...refunds] : refunds;
}

function ending({ runId, summary }) {
  if (!summary || ["completed", "paused"].includes(summary.state)) return [];
  const text = WHY_IT_STOPPED[summary.cause ?? summary.stopReason] ?? "Something went wrong on our side.";
  return [{ id: `${runId} ending`, look: "note", text }];
}

function refund({ id, function: called }, run) {
  const { order_id: order, cents } = JSON.parse(called.arguments);
  const call = run.calls[id], question = run.interrupts.find(({ toolCallId }) => toolCallId === id);
  const card = question ? approval(question) : progress(call, run);
  const choice = call.asked && call.effect !== "not_started" ? "You approved it. " : "";
  const title = `Refund of $${(cents / 100).toFixed(2)} for order ${order}`;
  return { id: `${run.runId} ${id}`, look: "card", title, ...card, text: choice + card.text };
}

function approval({ id: interruptId }) {
  const button = (label, approved) => {
    const resume = [{ interruptId, status: "resolved", payload: { approved } }];
    return { label, path: "agent", body: { runId: `${label} ${interruptId}`, messages: [], resume } };
  };
  return { text: "Nothing is sent until you approve it.", buttons: [button("Approve", true), button("Decline", false)] };
}

function progress({ status, error, effect, key }, run) {
  const settled = (text) => ({ look: "card settled", text });
  if (status === "replayed" || error === "AlreadyApplied") return settled("Not sent again: it was paid the first time.");
  if (status === "succeeded") return settled("Paid.");
  const resuming = status === "cancelled" && !run.summary;
  if (status === "pending" || status === "running" || resuming) return { text: "Waiting for the payment service…" };
  if (error === "NotApproved") return { text: "You declined it. Nothing was sent." };
  if (effect === "confirmed") return settled("No answer came, but the payment service has it as paid.");
  if (effect === "not_applied") return { text: "It did not go through. You can try again." };
  if (effect !== "not_started") return doubt(key);
  if (run.summary?.stopReason === "escalate") return { text: "Not sent again: the earlier one may have been paid." };
  return { text: "Not sent." };
}

function doubt(key) {
  return {
    look: "card doubt",
    text: "This may have been paid: it was sent, and no answer came. It won't be sent again until we know.",
    buttons: [{ label: "Ask the payment service", path: `uncertain/${key}/check` }],
  };
}
