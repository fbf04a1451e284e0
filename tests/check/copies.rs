//! Copies of rows and blocks are traced exactly, and a borrow of pinned memory declares its waits.

use std::{
    pin::pin,
    sync::mpsc,
    task::{Context, Wake, Waker},
    time::Duration,
};

use hccl::{Device, Error, Rows, testing};

use crate::expect;

#[test]
fn interleaved_rows_and_blocks_race_only_where_they_meet() {
    let race: &[&str] = &["memory-conflict"];
    let cases = [
        ("apart", &[][..]),
        ("rows", race),
        ("blocks", race),
        ("peer", race),
    ];
    expect(&cases, |variant| {
        let device = Device::new(0)?;
        let streams = [
            device.new_stream()?,
            device.new_stream()?,
            device.new_stream()?,
        ];
        let peer = Device::new(1)?.new_stream()?;
        let host = device.alloc_pinned::<u8>(3)?;
        let source = streams[0].upload(&[1u8; 3])?;
        let far = peer.upload(&[2u8; 3])?;
        let table = streams[0].upload(&[0u8; 12])?.into_shared();
        // Each copy writes a column of its own, but for the one that `variant` names.
        let column = |name, own| table.slice_mut(if variant == name { 0 } else { own }..);
        let rows = Rows::new(3, 1).with_destination_pitch(4);
        streams[0].copy_2d(&host, &mut table.view_mut(), rows)?;
        streams[1].copy_2d(&source, &mut column("rows", 1)?, rows)?;
        streams[2].copy_blocks(&source, &mut column("blocks", 2)?, 1, &[(0, 4), (1, 8)])?;
        peer.copy_2d(&far, &mut column("peer", 3)?, rows)?;
        streams
            .iter()
            .chain([&peer])
            .try_for_each(|it| it.synchronize())
    });
}

struct Woken(mpsc::Sender<()>);

impl Wake for Woken {
    fn wake(self: std::sync::Arc<Self>) {
        let _ = self.0.send(());
    }
}

#[test]
fn a_pinned_borrow_declares_a_wait_that_the_library_has_made_for_it() {
    expect(
        &[("borrowed", &[]), ("not borrowed", &["memory-conflict"])],
        |variant| {
            let device = Device::new(0)?;
            let first = device.new_stream()?;
            let second = device.new_stream()?;
            let host = device.alloc_pinned::<u8>(4)?;
            let mut x = device.alloc::<u8>(4)?;
            let mut y = device.alloc::<u8>(4)?;
            let (gate, opened) = mpsc::channel::<()>();
            testing::kernel(&first, "gate", &[], move |_| {
                let _ = opened.recv_timeout(Duration::from_secs(60));
                Ok(())
            })?;
            first.copy(&host, &mut x)?;
            // The library's thread confirms the copy, and the program never takes the outcome.
            let (wake, woken) = mpsc::channel();
            let waker = Waker::from(std::sync::Arc::new(Woken(wake)));
            let future = pin!(first.completion()?);
            assert!(future.poll(&mut Context::from_waker(&waker)).is_pending());
            drop(gate);
            woken
                .recv_timeout(Duration::from_secs(60))
                .map_err(Error::other)?;
            second.copy(&host, &mut y)?;
            if variant == "borrowed" {
                host.as_slice()?;
            }
            second.copy(&x, &mut y)?;
            second.synchronize()
        },
    );
}
