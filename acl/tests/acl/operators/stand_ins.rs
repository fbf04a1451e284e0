//! Stand-ins for operators, and ranges of a stand-in's operands.

use std::sync::mpsc;

use acl::{
    DataType, Error, ErrorKind, Operand, Result,
    operator::{Scalar, Tensor, TensorMut},
    testing,
};
use test_support::{assert_fails, assert_invalid, process::alone};

use crate::stream;

acl::operators! {
    // SAFETY: it has a stand-in, which checks its ranges.
    unsafe extern "aclnn" {
        fn everything(
            query: Tensor, keys: &[Tensor], mask: Option<Tensor>, lengths: Option<&[i64]>,
            heads: i64, scale: f64, layout: &str, flag: bool, alpha: Scalar, to: DataType,
            weights: &[f32], outs: &mut [TensorMut],
        ) = "aclnnEverything";
    }
}

#[test]
fn a_stand_in_gets_every_sort_of_argument() -> Result<()> {
    let (sender, seen) = mpsc::channel();
    let plan = |arguments: &acl::operator::Arguments| match arguments.int("heads")? {
        0 => Err(Error::new(ErrorKind::InvalidInput, "there are no heads")),
        _ => Ok(100),
    };
    testing::stand_in_with_plan("aclnnEverything", plan, move |arguments, memory| {
        let query = memory.read_tensor::<i32>(arguments.tensor("query")?)?;
        let key = memory.read_tensor::<i32>(&arguments.tensors("keys")?[1])?;
        let outs = arguments.tensors("outs")?;
        memory.write_tensor(&outs[0], &query)?;
        memory.write_tensor(&outs[1], &key)?;
        assert_invalid(arguments.tensor("mask"), "no argument \"mask\"");
        assert_invalid(arguments.int("scale"), "gives `int`");
        assert_invalid(memory.write_tensor(&outs[1], &query), "holds 1 elements");
        assert_invalid(
            memory.write_tensor(arguments.tensor("query")?, &query),
            "not declared",
        );
        let values = (
            arguments.has("mask"),
            arguments.ints("lengths")?,
            [arguments.int("heads")?, arguments.int("flag")?],
            [arguments.float("scale")?, arguments.float("alpha")?],
            arguments.text("layout")?,
            arguments.data_type("to")?,
            arguments.floats("weights")?,
        );
        sender.send(format!("{values:?}")).map_err(Error::other)
    })?;
    let stream = stream()?;
    let x = stream.upload(&[1, 2, 3, 4])?;
    let mut y = stream.zeros::<i32>(7)?;
    let mut launch = |heads| {
        let query = Tensor::new(&x, &[2, 2])?.transpose(0, 1)?;
        let last = x.slice(3..)?;
        let keys = [query, Tensor::new(&last, &[1])?];
        let (mut rows, mut rest) = y.split_at_mut(6)?;
        let rows = TensorMut::strided(&mut rows, &[2, 2], &[3, 1])?;
        let outs = &mut [rows, TensorMut::new(&mut rest, &[])?];
        let lengths = Some(&[7, 9][..]);
        let alpha = 2.5f32.into();
        let to = DataType::Bf16;
        everything(
            &stream,
            query,
            &keys,
            None,
            lengths,
            heads,
            0.5,
            "TND",
            true,
            alpha,
            to,
            &[1.5],
            outs,
        )
    };
    assert_invalid(launch(0), &["aclnnEverything", "no heads"]);
    launch(8)?;
    assert_eq!(stream.download(&y)?, [1, 3, 0, 2, 4, 0, 4]);
    let expected = r#"(false, [7, 9], [8, 1], [0.5, 2.5], "TND", Bf16, [1.5])"#;
    assert_eq!(Vec::from_iter(seen.try_iter()), [expected]);
    Ok(())
}

#[test]
fn a_range_outside_its_operand_fails_the_kernel() {
    alone(&[], || {
        let stream = stream()?;
        let mut x = stream.upload(&[1, 2, 3, 4])?;
        testing::kernel(&stream, "shift", &[Operand::in_place(&mut x)], |memory| {
            assert_invalid(memory.write_at(0, usize::MAX, &[0]), "does not lie within");
            memory.write_at(0, 2, &memory.read_range::<i32>(0, 1..3)?)
        })?;
        assert_eq!(stream.download(&x)?, [1, 2, 2, 3]);
        testing::kernel(&stream, "overrun", &[Operand::input(&x)], |memory| {
            memory.read_range::<i32>(0, 3..5).map(drop)
        })?;
        assert_fails(
            stream.synchronize(),
            ErrorKind::Vendor,
            "3..5 does not lie within the 4",
        );
        Ok(())
    });
}
