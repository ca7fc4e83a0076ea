#![allow(unsafe_code)]

use std::sync::Arc;

use demitasse_tensor::{Bool, DType, Tensor, sharing};
use proptest::prelude::*;

fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_slice(shape, &(0..shape.iter().product::<usize>() as i32).collect::<Vec<_>>()).unwrap()
}

#[test]
fn every_type_is_allocated_on_a_cache_line() {
    for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::String) {
        let tensor = Tensor::zeros(dtype, &[3]).unwrap();
        assert_eq!(tensor.as_bytes().unwrap().as_ptr().addr() % 64, 0);
        assert_eq!(tensor.to_f64s().unwrap(), [0.0; 3]);
    }
}

#[test]
fn impossible_shapes_are_errors() {
    for shape in [&[usize::MAX, 2][..], &[1 << 60], &[0, 1 << 40, 1 << 40], &[1; 65]] {
        assert!(Tensor::zeros(DType::F32, shape).is_err(), "{shape:?}");
    }
    assert!(Tensor::from_slice(&[2, 2], &[1f32]).is_err());
    assert!(counting(&[4]).as_strided(&[3], &[2], 0).is_err());
    assert!(counting(&[4]).as_strided(&[2], &[-1], 0).is_err());
}

#[test]
fn clones_are_values_and_aliases_are_not() {
    let mut original = counting(&[3]);
    let clone = original.clone();
    // SAFETY: the test holds one slice at a time.
    let mut alias = unsafe { sharing::alias(&mut original) }.unwrap();
    let before = sharing::version(&original);
    alias.as_mut_slice::<i32>().unwrap()[0] = 9;
    assert_eq!(original.as_slice::<i32>().unwrap(), [9, 1, 2]);
    assert_eq!(clone.as_slice::<i32>().unwrap(), [0, 1, 2]);
    assert_ne!(sharing::version(&original), before);
}

#[test]
fn an_alias_that_grows_leaves_its_neighbour_alone() {
    let mut whole = counting(&[4]);
    // SAFETY: the test holds one slice at a time.
    let mut left = unsafe { sharing::alias(&mut whole) }.unwrap().narrow(0, 0, 2).unwrap();
    left.copy_from(&Tensor::vector(&[7, 7])).unwrap();
    left.copy_from(&Tensor::vector(&[8, 8, 8])).unwrap();
    assert_eq!(whole.as_slice::<i32>().unwrap(), [7, 7, 2, 3]);
}

#[test]
fn exported_memory_has_no_version() {
    let mut tensor = counting(&[2]);
    // SAFETY: the test holds one slice at a time.
    unsafe { sharing::export(&mut tensor) }.unwrap();
    assert_eq!(sharing::version(&tensor), None);
}

#[test]
fn read_only_foreign_memory_is_copied_on_write_and_released() {
    let values = Arc::new([1i32, 2, 3]);
    let memory = sharing::Foreign {
        first: values.as_ptr().wrapping_add(2).cast_mut().cast(),
        dtype: DType::I32,
        shape: &[3],
        strides: &[-1],
        writable: false,
        owner: Box::new(values.clone()),
    };
    // SAFETY: the owner keeps all three values alive.
    let mut tensor = unsafe { sharing::import(memory) }.unwrap();
    tensor.as_mut_slice::<i32>().unwrap()[0] = 9;
    assert_eq!(tensor.as_slice::<i32>().unwrap(), [9, 2, 1]);
    assert_eq!((*values, Arc::strong_count(&values)), ([1, 2, 3], 1));
}

#[test]
fn casts_behave_as_in_c() {
    let floats = Tensor::vector(&[-1.7f32, 0.0, 0.4, 300.0]);
    assert_eq!(floats.cast(DType::I32).unwrap(), Tensor::vector(&[-1, 0, 0, 300]));
    assert_eq!(floats.cast(DType::Bool).unwrap(), Tensor::vector(&[true, false, true, true].map(Bool::from)));
    assert_eq!(Tensor::scalar(i64::MAX - 1).cast(DType::U64).unwrap(), Tensor::scalar(i64::MAX as u64 - 1));
    assert!(Tensor::scalar(b"1".to_vec()).cast(DType::F32).is_err());
}

#[test]
fn strings_move_with_their_views() {
    let strings = Tensor::from_slice(&[2, 2], &[b"a", b"b", b"c", b"d"].map(|text| text.to_vec())).unwrap();
    assert_eq!(strings.permute(&[1, 0]).unwrap().to_vec::<Vec<u8>>().unwrap().concat(), b"acbd");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

    #[test]
    fn views_agree_with_index_arithmetic(shape in [0..4usize, 1..4, 1..5], strides in [-9..9isize, -4..4, -2..3]) {
        let view = counting(&[100]).as_strided(&shape, &strides, 50).unwrap();
        let mut wanted = Vec::new();
        for i in 0..shape[0] as isize {
            for j in 0..shape[1] as isize {
                wanted.extend((0..shape[2] as isize).map(|k| (50 + i * strides[0] + j * strides[1] + k * strides[2]) as i32));
            }
        }
        prop_assert_eq!(view.to_vec::<i32>().unwrap(), wanted);
    }
}

#[test]
fn an_empty_tensor_may_have_a_size_past_int32() {
    assert_eq!(Tensor::zeros(DType::F32, &[3 << 30, 0]).unwrap().shape(), [3 << 30, 0]);
    assert!(Tensor::zeros(DType::F32, &[1 << 20, 0, 1 << 20]).unwrap_err().to_string().contains("is empty"));
}
