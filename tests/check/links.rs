//! One-sided puts, which by themselves order nothing on the target.

use std::{sync::Barrier, thread, time::Duration};

use hccl::{
    Device, Result, Secret,
    link::{Extent, Link, Region},
    testing,
};

use crate::{expect, witness};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Devices 1 and 2 put the same bytes into device 0, one after the other, and it then reads them.
fn two_writers(variant: &str) -> Result<()> {
    let secret = Secret::new("a secret of this test")?;
    let turn = Barrier::new(2);
    let offer = |index| {
        let stream = Device::new(index)?.new_stream()?;
        let buffer = stream.device().alloc_aligned::<u8>(64)?;
        stream.upload_into(&[index as u8; 64], &mut buffer.view_mut())?;
        let builder =
            Link::builder(stream.device()).with_region(&Region::register("data", &buffer)?);
        Ok::<_, hccl::Error>((stream, buffer, builder))
    };
    let (stream, target, builder) = offer(0)?;
    let listener = builder.listen("127.0.0.1:0", &secret)?;
    let write = |index| {
        let (_, source, builder) = offer(index)?;
        let link = builder.connect(listener.local_addr(), &secret)?;
        link.notification(TIMEOUT)?;
        if index == 2 {
            turn.wait();
            if variant != "undeclared" {
                testing::awaited("first put");
            }
        }
        link.put(
            &source,
            &link.remote_region("data")?,
            [Extent::new(0, 0, 64)],
        )?
        .wait()?;
        if index == 1 {
            testing::signal("first put");
            turn.wait();
        }
        link.notify(b"landed")?;
        link.notification(TIMEOUT)
    };
    thread::scope(|scope| {
        let writers = [1, 2].map(|index| scope.spawn(move || write(index)));
        let links = [listener.accept(TIMEOUT)?, listener.accept(TIMEOUT)?];
        links.iter().try_for_each(|link| link.notify(b"go"))?;
        if variant != "unnotified" {
            links
                .iter()
                .try_for_each(|link| link.notification(TIMEOUT).map(drop))?;
        }
        let landed = stream.download(&target)?;
        assert!(variant == "unnotified" || landed == [2; 64]);
        links.iter().try_for_each(|link| link.notify(b"done"))?;
        writers
            .into_iter()
            .try_for_each(|writer| writer.join().unwrap().map(drop))
    })
}

#[test]
fn puts_are_ordered_by_notifications_and_declarations() {
    let cases = [
        ("undeclared", &["memory-conflict"][..]),
        ("unnotified", &["early-copy"]),
        ("declared", &[]),
    ];
    if let Some(reports) = expect(&cases, two_writers) {
        let calls: Vec<_> = witness(&reports[0]).into_iter().map(|it| it.1).collect();
        assert_eq!(calls, ["HcclBatchPut"; 2]);
    }
}
