// Reads JSON Lines from standard input, and prints the schema that quicktype infers by default.
import { text } from "node:stream/consumers";
import { InputData, jsonInputForTargetLanguage, quicktype } from "quicktype-core";

const input = jsonInputForTargetLanguage("schema");
await input.addSource({ name: "Message", samples: (await text(process.stdin)).split("\n") });
const inputData = new InputData();
inputData.addInput(input);
console.log((await quicktype({ inputData, lang: "schema" })).lines.join("\n"));
