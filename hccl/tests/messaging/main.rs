//! Tagged messaging, through its public API.

mod cancellation;
mod channels;
mod counters;
mod deadlines;
mod device;
mod failures;
mod fixture;
mod random;
mod random_cancellation;
mod requests;
mod setup;
mod victim;
