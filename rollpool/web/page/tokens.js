// The sequences that a trainer gets, coloured by loss mask and logprob.

import { h } from "./dom.js";
import { count, plural, score, sum } from "./format.js";
import { hideTip, inBatches, key, note, showTip } from "./widgets.js";

const TOKENS_AT_ONCE = 6000;
const SHADE_FLOORS = [-0.1, -0.7, -1.6, -3]; // About 90%, 50%, 20% and 5% likely.
const shade = (logprob) => SHADE_FLOORS.filter((floor) => logprob < floor).length;

function sequence(tokens, number, all) {
  const { token_ids: ids, loss_mask: mask, logprobs, versions, text } = tokens;
  const token = (id, n) => {
    const kind = mask[n] ? `span.trained.shade-${shade(logprobs[n])}` : "span.masked";
    return h(kind, { "data-at": n }, text ? text[n].replaceAll("\n", "↵\n") : String(id));
  };
  const pointermove = (event) => {
    const n = event.target.dataset.at;
    if (n == null) return hideTip();
    const chance = `${(100 * Math.exp(logprobs[n])).toPrecision(3)}% likely`;
    const facts = mask[n]
      ? [`logprob ${logprobs[n]}, ${chance}`, `policy version ${versions[n]}`]
      : [];
    showTip(event, `Token ${ids[n]} at ${n}`, `loss mask ${mask[n]}`, ...facts);
  };
  const trained = sum(mask, Number);
  const title = all.length > 1 ? `Sequence ${number + 1}: ` : "";
  return h(
    "",
    note(
      `${title}${plural(ids.length, "token")}, ${count(trained)} in the loss mask, `,
      `mean logprob ${score(sum(logprobs, Number) / trained)}`,
    ),
    h(
      text ? ".tokens" : ".tokens.ids",
      { pointermove, pointerleave: hideTip },
      inBatches(ids, TOKENS_AT_ONCE, token),
    ),
  );
}

export function tokenView(side, unfit) {
  const { sequences, tokenizer } = side;
  if (!sequences.length) {
    const asked = unfit && unfit !== "no_tokens";
    return note(asked ? `No tokens to train on: ${unfit}.` : "No tokens. Record them with --tokens.");
  }
  const scale = ["over 90% likely", "50–90%", "20–50%", "5–20%", "under 5%"];
  return [
    h(".keys", key("masked", "loss mask 0"), scale.map((label, n) => key(`shade-${n}`, label))),
    unfit && note(`A trainer is given none of these: ${unfit}.`),
    inBatches(sequences, 4, (tokens, n) => sequence(tokens, n, sequences)),
    note(tokenizer ? `Decoded with ${tokenizer}.` : "Ids are shown: no tokenizer was found on disk."),
  ];
}
