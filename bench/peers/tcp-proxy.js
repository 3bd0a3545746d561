// Copies bytes between each client and the broker, without parsing them.
import { connect, createServer } from "node:net";
import { pipeline } from "node:stream";

const [listenPort, brokerPort] = process.argv.slice(2).map(Number);
createServer({ noDelay: true }, (client) => {
  const broker = connect({ host: "127.0.0.1", port: brokerPort, noDelay: true });
  pipeline(client, broker, client, () => {});
}).listen(listenPort, "127.0.0.1");
