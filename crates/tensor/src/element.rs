//! The Rust types that tensors can hold.

use std::fmt::Debug;

use half::{bf16, f16};

use crate::DType;

/// An element of a string tensor. Caffe2's strings hold any bytes.
pub type ByteString = Vec<u8>;

/// An element of a boolean tensor.
///
/// This is not Rust's `bool`, because memory from another framework can hold any byte there.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Bool(u8);

impl Bool {
    /// The value as a `bool`. Any byte but zero is true.
    pub const fn get(self) -> bool {
        self.0 != 0
    }
}

impl From<bool> for Bool {
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

impl PartialEq for Bool {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

impl PartialOrd for Bool {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        self.get().partial_cmp(&other.get())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that tensors can hold.
pub trait Element: sealed::Sealed + Clone + Debug + Default + PartialOrd + Send + Sync + 'static {
    /// The [`DType`] of tensors that hold this type.
    const DTYPE: DType;
}

/// An element that is not a string. Conversions behave as in C, and integer arithmetic wraps.
#[allow(missing_docs)]
pub trait Number: Element + bytemuck::Pod {
    fn from_f64(value: f64) -> Self;
    fn from_i64(value: i64) -> Self;
    fn to_f64(self) -> f64;
    fn to_i64(self) -> i64;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Division. An integer divided by zero gives zero, so callers that care check first.
    fn over(self, other: Self) -> Self;
}

macro_rules! elements {
    ($($type:ty: $name:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$name;
        }
    )*};
}

elements!(f32: F32, f64: F64, f16: F16, bf16: BF16, i8: I8, i16: I16, i32: I32, i64: I64);
elements!(u8: U8, u16: U16, u32: U32, u64: U64, Bool: Bool, ByteString: String);

/// Rounds toward zero. C leaves a NaN or a value out of range undefined; here it gives the lowest integer, as it does
/// in Caffe2, NumPy and PyTorch on x86.
#[inline]
fn truncate_to_i32(value: f64) -> i32 {
    if value < -f64::from(i32::MIN) { value as i32 } else { i32::MIN }
}

/// [`truncate_to_i32`], for 64 bits.
#[inline]
fn truncate_to_i64(value: f64) -> i64 {
    if value < -(i64::MIN as f64) { value as i64 } else { i64::MIN }
}

macro_rules! number {
    ($type:ty, $from_f64:expr, $from_i64:expr, $to_f64:expr, $to_i64:expr; $($name:ident: $operation:expr),*) => {
        impl Number for $type {
            number!(@convert from_f64: f64 => Self, $from_f64);
            number!(@convert from_i64: i64 => Self, $from_i64);
            #[inline]
            fn to_f64(self) -> f64 {
                ($to_f64 as fn(Self) -> f64)(self)
            }
            #[inline]
            fn to_i64(self) -> i64 {
                ($to_i64 as fn(Self) -> i64)(self)
            }
            $(#[inline]
            fn $name(self, other: Self) -> Self {
                ($operation as fn(Self, Self) -> Self)(self, other)
            })*
        }
    };
    (@convert $name:ident: $from:ty => $to:ty, $conversion:expr) => {
        #[inline]
        fn $name(value: $from) -> $to {
            ($conversion as fn($from) -> $to)(value)
        }
    };
    (float $type:ty, $from_f64:expr, $from_i64:expr, $to_f64:expr) => {
        number!($type, $from_f64, $from_i64, $to_f64, |x| truncate_to_i64(Number::to_f64(x));
            plus: |a, b| a + b, minus: |a, b| a - b, times: |a, b| a * b, over: |a, b| a / b);
    };
    (integers $truncate:expr; $($type:ty),*) => {$(
        number!($type, |x| $truncate(x) as Self, |x| x as Self, |x| x as f64, |x| x as i64;
            plus: Self::wrapping_add, minus: Self::wrapping_sub, times: Self::wrapping_mul,
            over: |a, b| if b == 0 { 0 } else { a.wrapping_div(b) });
    )*};
}

number!(float f32, |x| x as f32, |x| x as f32, f64::from);
number!(float f64, |x| x, |x| x as f64, |x| x);
number!(float f16, f16::from_f64, |x| f16::from_f64(x as f64), f16::to_f64);
number!(float bf16, bf16::from_f64, |x| bf16::from_f64(x as f64), bf16::to_f64);
number!(integers truncate_to_i32; i8, i16, i32, u8, u16);
number!(integers truncate_to_i64; i64, u32);
number!(integers |x| x as i128; u64);
number!(Bool, |x| (x != 0.0).into(), |x| (x != 0).into(), |x| x.get().into(), |x| x.get().into();
    plus: |a, b| (a.get() | b.get()).into(), minus: |a, b| (a.get() ^ b.get()).into(),
    times: |a, b| (a.get() & b.get()).into(), over: |a, b| (a.get() & b.get()).into());
