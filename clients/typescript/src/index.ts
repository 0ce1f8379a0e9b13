/**
 * The deltafan edge for Node and browsers. It follows channels through relays, and never talks
 * to the center.
 */
export { Content, type Change } from "./content.js";
export { Edge, type EdgeOptions, type FollowOptions, type Following } from "./edge.js";
export { DeltafanError } from "./error.js";
export type { EdgeStorage } from "./local-copy.js";
export type {
  BatchHandlers,
  Message,
  MessageHandlers,
  MessageOptions,
} from "./messages/options.js";
export { readSnapshot, type Snapshot, type SnapshotOptions } from "./snapshot.js";
export type { Handler, HandlerResult, Update } from "./subscription.js";
export type { TokenSource } from "./token.js";
export type { TransportName } from "./transports/transport.js";
