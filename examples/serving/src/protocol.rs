//! The tagged messages between the front end and its workers.

use std::net::SocketAddr;

use anyhow::Result;
use hccl::messaging::Endpoint;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::weights::Files;

#[derive(Clone, Copy, Serialize, Deserialize, clap::ValueEnum)]
pub enum Library {
    Hccl,
    Lccl,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Both,
    Prefill,
    Decode,
}

/// A message, whose type has a tag of its own. Both ends are one binary, so it needs no version.
pub trait Message: Serialize + DeserializeOwned {
    const TAG: u32;
}

/// What a worker is to do.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub files: Files,
    pub library: Library,
    pub role: Role,
    pub rank: usize,
    pub size: usize,
    pub device: usize,
    /// The ranks of the other group that have some of its heads.
    pub peers: Vec<usize>,
}

/// A group's root info. Rank 0 sends it to the front end, which sends it to every rank.
#[derive(Serialize, Deserialize)]
pub struct Root(pub Vec<u8>);

/// From a prefill rank, by way of the front end, to each decode rank that is its peer.
#[derive(Serialize, Deserialize)]
pub struct CacheAddress(pub SocketAddr);

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub prompt_ids: Vec<u32>,
    pub tokens: usize,
}

/// The tokens that a worker has made. Every worker ends with one.
#[derive(Serialize, Deserialize)]
pub struct Reply(pub Vec<u32>);

macro_rules! tags {
    ($($message:ident = $tag:literal),*) => {$(
        impl Message for $message {
            const TAG: u32 = $tag;
        }
    )*};
}
tags!(
    Assignment = 1,
    Root = 2,
    CacheAddress = 3,
    Request = 4,
    Reply = 5
);

/// An endpoint of two ranks: the front end and one worker.
pub struct Connection(pub Endpoint);

impl Connection {
    pub fn send<M: Message>(&self, message: &M) -> Result<()> {
        // The send completes even though its request is dropped.
        drop(
            self.0
                .isend(serde_json::to_vec(message)?, 1 - self.0.rank(), M::TAG)?,
        );
        Ok(())
    }

    pub fn recv<M: Message>(&self) -> Result<M> {
        let timeout = hccl::Runtime::get()?.timeout();
        let bytes = self.0.recv::<u8>(1 - self.0.rank(), M::TAG, timeout)?;
        Ok(serde_json::from_slice(&bytes)?)
    }
}
