// Usage: node client.js publish|consume|consume-and-wait URL COUNT
// Prints the ids of the messages that were nacked (publish) or received (consume).
const amqp = require("amqplib");

async function publishOrders(connection, count) {
  // Two channels, whose frames amqplib interleaves.
  const channels = [await connection.createConfirmChannel(), await connection.createConfirmChannel()];
  const outcomes = Array.from({ length: count }, (_, id) => new Promise((resolve) => {
    const body = Buffer.from(JSON.stringify(id % 7 ? { id, amount: 9.5 } : { id }));
    const options = { type: "order.created", persistent: true };
    channels[id % 2].publish("orders", "order.eu", body, options, (error) => resolve(error ? [id] : []));
  }));
  return (await Promise.all(outcomes)).flat();
}

async function consumeOrders(connection, count) {
  const channel = await connection.createChannel();
  await channel.prefetch(50);
  const ids = [];
  await new Promise((resolve) => channel.consume("billing", (message) => {
    ids.push(JSON.parse(message.content).id);
    if (ids.length % 10 === 0 || ids.length === count) channel.ackAll();
    if (ids.length === count) resolve();
  }));
  await channel.close();
  return ids;
}

// Acks the first `count` messages, prints their ids, and waits until the connection is lost.
async function consumeAndWait(connection, count) {
  connection.on("error", () => {}).on("close", () => process.exit());
  const channel = await connection.createChannel();
  await channel.prefetch(100);
  const ids = [];
  await new Promise(() => channel.consume("billing", (message) => {
    if (ids.length === count) return;
    ids.push(JSON.parse(message.content).id);
    channel.ack(message);
    if (ids.length === count) console.log(JSON.stringify(ids));
  }));
}

(async () => {
  const [action, url, count] = process.argv.slice(2);
  const connection = await amqp.connect(url);
  const actions = { publish: publishOrders, consume: consumeOrders, "consume-and-wait": consumeAndWait };
  console.log(JSON.stringify(await actions[action](connection, Number(count))));
  await connection.close();
})();
