// For each binary language, a function that returns the validator of each type.
import { readdirSync, readFileSync } from "node:fs";
import { basename, join } from "node:path";

async function loadProtobuf({ schemas }) {
  const { default: protobuf } = await import("protobufjs");
  const root = protobuf.loadSync(join(schemas, "bench.proto"));
  const types = root.lookup("bench").nestedArray;
  return types.map((type) => [`bench.${type.name}`, (body) => type.decode(body)]);
}

async function loadProtovalidate({ descriptors }) {
  const { createFileRegistry, fromBinary } = await import("@bufbuild/protobuf");
  const { FileDescriptorSetSchema } = await import("@bufbuild/protobuf/wkt");
  const { createValidator } = await import("@bufbuild/protovalidate");
  const files = fromBinary(FileDescriptorSetSchema, readFileSync(descriptors));
  const registry = createFileRegistry(files);
  const validator = createValidator({ registry, failFast: true });
  return registry
    .getFile("bench.proto")
    .messages.map((type) => [
      type.typeName,
      (body) => validator.validate(type, fromBinary(type, body)).kind === "valid",
    ]);
}

async function loadAvro({ schemas }) {
  const { default: avro } = await import("avsc");
  return readdirSync(schemas).map((file) => {
    const type = avro.Type.forSchema(JSON.parse(readFileSync(join(schemas, file), "utf8")));
    return [basename(file, ".avsc"), (body) => type.fromBuffer(body)];
  });
}

export const loaders = { protobuf: loadProtobuf, protovalidate: loadProtovalidate, avro: loadAvro };
