//! Links in HIXL's protocol, against a peer that shares no code with them, on the mock.

mod client;
mod fixture;
mod mooncake;
mod peer;
mod rejections;
mod requests;
mod server;
mod wire;
