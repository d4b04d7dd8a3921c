// Makes one request with @ag-ui/client for each line of input, and prints what the client made of the stream.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const agents = new Map();
let complaints;
console.warn = (...parts) => complaints.push(parts.join(" "));

for await (const line of createInterface({ input: process.stdin })) {
  const { url, threadId, messages, ...parameters } = JSON.parse(line);
  if (!agents.has(threadId)) agents.set(threadId, new HttpAgent({ url, threadId, headers: { user: "customer" } }));
  const agent = agents.get(threadId);
  let ending;
  complaints = [];
  agent.addMessages(messages);
  await agent
    .runAgent(parameters, {
      onRunFinishedEvent: ({ event }) => void (ending = event),
      onRunErrorEvent: ({ event }) => void (ending = event),
    })
    .catch((error) => complaints.push(String(error)));
  console.log(JSON.stringify({ ending, complaints, messages: agent.messages }));
}
