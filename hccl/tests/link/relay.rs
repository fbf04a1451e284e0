//! A TCP relay between a caller and a listener of this test, which can drop or replace bytes.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex, mpsc},
    thread,
};

/// What a caller sends before its first message: a hello and the proof of the secret.
pub const HANDSHAKE: usize = 58 + 32;

pub struct Relay {
    pub address: SocketAddr,
    /// How many more of the caller's bytes get through.
    allowance: Arc<Mutex<usize>>,
    used_up: mpsc::Receiver<()>,
    to_listener: TcpStream,
}

impl Relay {
    /// Takes one caller, and passes on the first `allowance` bytes that it sends.
    pub fn new(listener: SocketAddr, allowance: usize) -> Self {
        let front = TcpListener::bind("127.0.0.1:0").unwrap();
        let (tell, used_up) = mpsc::channel();
        let relay = Self {
            address: front.local_addr().unwrap(),
            allowance: Arc::new(Mutex::new(allowance)),
            used_up,
            to_listener: TcpStream::connect(listener).unwrap(),
        };
        let allowance = relay.allowance.clone();
        let mut back = relay.to_listener.try_clone().unwrap();
        thread::spawn(move || -> io::Result<()> {
            let (mut caller, _) = front.accept()?;
            let mut from = back.try_clone()?;
            let mut to = caller.try_clone()?;
            thread::spawn(move || {
                let _ = io::copy(&mut from, &mut to);
                to.shutdown(Shutdown::Both)
            });
            let mut bytes = [0; 4096];
            while let len @ 1.. = caller.read(&mut bytes)? {
                let mut left = allowance.lock().unwrap();
                back.write_all(&bytes[..len.min(*left)])?;
                *left = left.saturating_sub(len);
                if *left == 0 {
                    let _ = tell.send(());
                }
            }
            Ok(())
        });
        relay
    }

    /// Drops whatever the caller sends from now on.
    pub fn silence(&self) {
        *self.allowance.lock().unwrap() = 0;
    }

    /// Once the caller is silenced, sends `bytes` in its place, and nothing after them.
    pub fn end_with(mut self, bytes: &[u8]) {
        self.used_up.recv().unwrap();
        self.to_listener.write_all(bytes).unwrap();
        let _ = self.to_listener.shutdown(Shutdown::Write);
    }
}
