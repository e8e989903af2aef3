//! What stands between a stranger and the gateway: keys, limits, and distrust of the agent.

mod agent;
mod limits;
mod objects;
mod routes;
