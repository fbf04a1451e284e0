//! What a tensor refuses, and the names of element types.

use acl::{
    DataType::{self, *},
    Result,
    operator::{Tensor, TensorMut},
};
use test_support::assert_invalid;

use crate::stream;

#[test]
fn a_tensor_stays_within_its_view() -> Result<()> {
    let device = stream()?.device();
    let mut x = device.alloc::<f32>(12)?;
    assert_eq!(Tensor::new(&x, &[2, 3, 2])?.strides(), [6, 2, 1]);
    assert_eq!(
        Tensor::strided(&x, &[2, 2], &[10, 1])?
            .transpose(0, 1)?
            .strides(),
        [1, 10]
    );
    assert_invalid(
        Tensor::new(&x, &[13]),
        "has 13 elements, and the view has 12",
    );
    assert_invalid(Tensor::new(&x, &[11]), "slice the view");
    assert_invalid(Tensor::strided(&x, &[2, 2], &[11, 1]), "over 13 elements");
    assert_invalid(
        Tensor::strided(&x, &[3, 3], &[1 << 62, 1 << 62]),
        "reaches over",
    );
    assert_invalid(Tensor::strided(&x, &[1], &[usize::MAX]), "below 2^63");
    assert_invalid(
        Tensor::strided(&x, &[1 << 32, 1 << 32], &[0, 0]),
        "too large",
    );
    assert_invalid(Tensor::strided(&x, &[2, 2], &[1]), "needs 2 strides");
    assert_invalid(Tensor::new(&x, &[1; 9]), "at most 8 axes");
    assert_invalid(Tensor::new(&x, &[12])?.transpose(0, 1), "no axis 1");
    assert_invalid(Tensor::new(&x, &[12])?.into_bool(), "holds f32, not u8");
    assert_invalid(
        Tensor::new(&device.alloc_pinned::<u8>(1)?, &[1]),
        "host memory",
    );
    assert_invalid(TensorMut::strided(&mut x, &[2], &[0]), "overlap itself");
    assert_invalid(
        TensorMut::strided(&mut x, &[2, 3], &[2, 1]),
        "overlap itself",
    );
    Ok(())
}

#[test]
fn types_parse_from_the_names_of_safetensors_and_torch() -> Result<()> {
    for (data_type, names) in [
        (I8, "I8 torch.int8"),
        (I16, "I16 torch.int16 torch.short"),
        (I32, "I32 torch.int32 torch.int"),
        (I64, "I64 torch.int64 torch.long"),
        (U8, "U8 torch.uint8"),
        (U16, "U16 torch.uint16"),
        (U32, "U32 torch.uint32"),
        (U64, "U64 torch.uint64"),
        (F16, "F16 torch.float16 torch.half half"),
        (Bf16, "BF16 torch.bfloat16 bfloat16"),
        (F32, "F32 torch.float32 torch.float"),
        (F64, "F64 torch.float64 torch.double"),
        (F8E4M3, "F8_E4M3 torch.float8_e4m3fn"),
        (F8E5M2, "F8_E5M2 torch.float8_e5m2"),
        (F8E8M0, "F8_E8M0 torch.float8_e8m0fnu"),
    ] {
        for name in names.split(' ') {
            assert_eq!(name.parse::<DataType>()?, data_type, "{name}");
        }
    }
    for other in ["torch.float8_e4m3fnuz", "torch.", "C64"] {
        assert_invalid(other.parse::<DataType>(), "no element type");
    }
    Ok(())
}
