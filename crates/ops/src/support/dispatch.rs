//! Choosing a kernel's element type at run time.

/// Evaluates `$body` with `$T` bound to the type of an input, or returns an error that lists the types allowed.
///
/// Without a list, they are those of Caffe2's arithmetic: float32, float64, int32 and int64.
macro_rules! by_dtype {
    ($call:expr, $input:expr, $T:ident => $body:expr) => {
        by_dtype!($call, $input, [f32, f64, i32, i64], $T => $body)
    };
    ($call:expr, $input:expr, [$($type:ty),+], $T:ident => $body:expr) => {
        match $call.dtype($input)? {
            $(<$type as demitasse_tensor::Element>::DTYPE => { type $T = $type; $body })+
            _ => return Err($call.wrong_dtype($input, &[$(<$type as demitasse_tensor::Element>::DTYPE),+])),
        }
    };
}

/// Evaluates `$body` with `$T` bound to the [wide type](crate::support::wide) of an input, which may hold any numbers.
macro_rules! by_wide_type {
    ($call:expr, $input:expr, $T:ident => $body:expr) => {
        by_wide_type!(@match $call, $input, $T, $body, F32 f32, F64 f64, I32 i32, I64 i64)
    };
    (@match $call:expr, $input:expr, $T:ident, $body:expr, $($name:ident $type:ty),+) => {
        match crate::support::wide::wide_type($call, $input)? {
            $(demitasse_tensor::DType::$name => { type $T = $type; $body })+
            _ => { type $T = u64; $body }
        }
    };
}
