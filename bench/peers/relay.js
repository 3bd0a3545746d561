// A validating relay in Node, written for speed: amqplib, ajv, confirms and batched acks.
import { readdirSync, readFileSync } from "node:fs";
import { basename, join } from "node:path";
import { gunzipSync } from "node:zlib";
import Ajv from "ajv";
import addFormats from "ajv-formats";
import amqp from "amqplib";
import { loaders } from "./binary-validators.js";

const parameters = JSON.parse(process.argv[2]);
const validators = new Map(await loaders[parameters.language]?.(parameters));
const ajv = addFormats(new Ajv());
for (const file of parameters.language ? [] : readdirSync(parameters.schemas)) {
  const schema = JSON.parse(readFileSync(join(parameters.schemas, file), "utf8"));
  validators.set(basename(file, ".json"), ajv.compile(schema));
}

function isValid({ content, properties }) {
  let body;
  try {
    if (parameters.language) return validators.get(properties.type)?.(content);
    const text = properties.contentEncoding === "gzip" ? gunzipSync(content) : content;
    body = JSON.parse(text.toString());
  } catch {
    return false;
  }
  return parameters.envelope
    ? validators.get(body?.type)?.(body.data)
    : validators.get(properties.type)?.(body);
}

const options = { noDelay: true, ca: parameters.ca ? [readFileSync(parameters.ca)] : undefined };
const source = await amqp.connect(parameters.url, options);
const target = await amqp.connect(parameters.url, options);

async function relayQueue(queue) {
  const consumer = await source.createChannel();
  const publisher = await target.createConfirmChannel();
  const inFlight = [];
  let ackDue = false;

  function ackConfirmed() {
    ackDue = false;
    let count = 0;
    while (inFlight[count]?.confirmed) count++;
    if (count) consumer.ack(inFlight.splice(0, count).pop().message, true);
  }

  publisher.on("return", () => {
    throw new Error("a message was unroutable");
  });
  await consumer.prefetch(parameters.prefetch);
  await consumer.consume(queue, (message) => {
    if (!isValid(message)) return consumer.reject(message, false);
    const { fields, content, properties } = message;
    const entry = { message, confirmed: false };
    inFlight.push(entry);
    properties.mandatory = true;
    publisher.publish(parameters.exchange, fields.routingKey, content, properties, (error) => {
      if (error) throw error;
      entry.confirmed = true;
      if (!ackDue) setImmediate(ackConfirmed);
      ackDue = true;
    });
  });
}

await Promise.all(parameters.queues.map(relayQueue));
