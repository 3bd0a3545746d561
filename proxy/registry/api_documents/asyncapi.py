"""Reads the channels and messages of an AsyncAPI 2 or 3 document."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from proxy.registry.api_documents.nodes import DocumentNode

_MAX_ONE_OF_DEPTH = 3


@dataclass(eq=False)
class AsyncApiMessage:
    """A message object, with its references followed."""

    node: DocumentNode
    layers: list[DocumentNode]
    """The message and its traits, in ascending priority."""
    type_name: str
    channel_name: str
    """The first channel that has the message, or `""`."""
    routing_keys: list[str] = field(default_factory=list)

    def get_text(self, *keys: str) -> str | None:
        """Return the string at `keys`, with traits applied."""
        return _get_layered_text(self.layers, *keys)

    def get_declared_name(self) -> str | None:
        """Return the type name that the message declares, or None."""
        return (
            self.get_text("bindings", "amqp", "messageType")
            or self.get_text("name")
            or self.get_text("messageId")
        )


@dataclass
class AsyncApiChannel:
    """A channel, with the messages and `cc` routing keys of its operations."""

    name: str
    node: DocumentNode
    address: str | None
    cc_keys: list[str] = field(default_factory=list)
    messages: list[AsyncApiMessage] = field(default_factory=list)

    def get_binding(self, *keys: str) -> str | None:
        """Return the string at `keys` in the AMQP channel binding."""
        return self.node.get_text("bindings", "amqp", *keys)

    def list_routing_keys(self) -> list[str]:
        """Return the patterns that select the channel's messages."""
        keys = [*self.cc_keys, *filter(None, [self.address])]
        exchange = self.get_binding("exchange", "name")
        if exchange and self.address:
            # Springwolf writes the address as `exchange_routingKey`.
            keys.append(self.address.removeprefix(f"{exchange}_"))
        return list(dict.fromkeys(keys))


class AsyncApiDocument:
    """The channels of a document and all its messages, including those in no channel."""

    def __init__(self, root: DocumentNode, major_version: int) -> None:
        """Raises SchemaError."""
        self._major_version = major_version
        self._messages: dict[tuple[str, str], AsyncApiMessage] = {}
        self._channels: dict[tuple[str, str], list[AsyncApiChannel]] = {}
        self.channels: list[AsyncApiChannel] = []
        for node in root.get_member("components", "messages").iter_members():
            self._add_message(node, "")
        for node in root.get_member("channels").iter_members():
            if not (node.key.startswith("x-") and not isinstance(node.value, dict)):
                self._add_channel(node)
        for operation in root.get_member("operations").iter_members():
            target = operation.get_member("channel").follow_references()
            for channel in self._channels.get((target.file_name, target.pointer), ()):
                channel.cc_keys += self._list_cc_keys(operation)
        self.messages = list(self._messages.values())
        for channel in self.channels:
            for message in channel.messages:
                message.routing_keys += channel.list_routing_keys()
        self._qualify_ambiguous_names()

    def _add_channel(self, reference: DocumentNode) -> None:
        node = reference.follow_references()
        if self._major_version == 2:
            channel = AsyncApiChannel(reference.key, node, reference.key)
            message_nodes: list[DocumentNode] = []
            for operation in map(node.get_member, ("publish", "subscribe")):
                channel.cc_keys += self._list_cc_keys(operation)
                message_nodes += _iter_alternatives(operation.get_member("message"))
        else:
            channel = AsyncApiChannel(reference.key, node, node.get_text("address"))
            message_nodes = list(node.get_member("messages").iter_members())
        channel.messages = [self._add_message(each, channel.name) for each in message_nodes]
        self._channels.setdefault((node.file_name, node.pointer), []).append(channel)
        self.channels.append(channel)

    def _add_message(self, reference: DocumentNode, channel_name: str) -> AsyncApiMessage:
        node = reference.follow_references()
        if not isinstance(node.value, dict):
            raise reference.create_error(f"the message {reference.key!r} must be a mapping")
        if (location := (node.file_name, node.pointer)) not in self._messages:
            has_key = self._major_version == 3 or not channel_name
            key = reference.key if has_key else channel_name if node is reference else node.key
            message = AsyncApiMessage(node, self._list_layers(node), key, channel_name)
            message.type_name = message.get_declared_name() or key
            self._messages[location] = message
        return self._messages[location]

    def _list_layers(self, node: DocumentNode) -> list[DocumentNode]:
        """Traits override their object in AsyncAPI 2, and the object overrides them in 3."""
        traits = list(node.get_member("traits").iter_items())
        return [node, *traits] if self._major_version == 2 else [*traits, node]

    def _list_cc_keys(self, operation: DocumentNode) -> list[str]:
        for layer in reversed(self._list_layers(operation)):
            cc = layer.get_member("bindings", "amqp", "cc")
            if cc.value is not None:
                # FastStream writes a string in AsyncAPI 2.
                items = [cc] if isinstance(cc.value, str) else cc.iter_items()
                return [key for item in items if (key := item.get_text())]
        return []

    def _qualify_ambiguous_names(self) -> None:
        """Make the names of inline messages unique: their keys are local to a channel."""
        inline_messages = [
            message
            for message in self.messages
            if message.channel_name and not message.get_declared_name()
        ]
        name_counts = Counter(message.type_name for message in self.messages)
        ordinals = Counter[str]()
        for message in inline_messages:
            if name_counts[name := message.type_name] > 1:
                ordinals[name] += 1
                suffix = ordinals[name] if name == message.channel_name else name
                message.type_name = f"{message.channel_name}:{suffix}"


def _get_layered_text(layers: list[DocumentNode], *keys: str) -> str | None:
    return next(filter(None, (layer.get_text(*keys) for layer in reversed(layers))), None)


def _iter_alternatives(message: DocumentNode, depth: int = 0) -> Iterator[DocumentNode]:
    """Yield the message of an AsyncAPI 2 operation, or each message in its `oneOf`."""
    if (alternatives := message.get_member("oneOf")).value is None:
        if message.value is not None:
            yield message
    elif depth >= _MAX_ONE_OF_DEPTH:
        raise alternatives.create_error(f"oneOf is nested more than {_MAX_ONE_OF_DEPTH} deep")
    else:
        for alternative in alternatives.iter_items():
            yield from _iter_alternatives(alternative, depth + 1)
