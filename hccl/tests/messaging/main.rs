//! Tagged messaging, through its public API.

mod channels;
mod device;
mod failures;
mod fixture;
mod random;
mod requests;
mod setup;
