// node ask.js URL KEY < request.json: prints what the official SDK makes of the server.

import { json } from "node:stream/consumers";
import { AuthenticationError, TypeSafeClient, choice, noul, score } from "@typesafe-ai/sdk";

const [baseURL, apiKey] = process.argv.slice(2);
const { state, questions } = await json(process.stdin);
const builders = { noul, choice, score };
const request = {
  state,
  questions: Object.fromEntries(
    Object.entries(questions).map(([id, q]) => [id, builders[q.type](q.instructions, q.criteria)]),
  ),
};

const client = new TypeSafeClient({ baseURL, apiKey, timeout: 120_000 });
const refused = await new TypeSafeClient({ baseURL, apiKey: "wrong" }).systemOne(request).catch((error) => error);
console.log(
  JSON.stringify({
    reply: await client.systemOne(request),
    models: await client.models.list(),
    refusal: refused instanceof AuthenticationError && refused.message,
  }),
);
