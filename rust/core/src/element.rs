//! The number types that a column can have, and checked conversion between them.

use std::fmt;

use bytemuck::{Pod, Zeroable};
pub use half::f16;

/// Ordered so that each kind can express the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Bool,
    Int,
    Float,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    F32,
    F64,
}

/// Evaluates `$body` with `$T` as the [`Element`] of a [`DType`] known only at run time.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@each $dtype, $T, $body,
            Bool: $crate::element::Flag, I8: i8, I16: i16, I32: i32, I64: i64, U8: u8, U16: u16,
            U32: u32, U64: u64, F16: $crate::element::f16, F32: f32, F64: f64)
    };
    (@each $dtype:expr, $T:ident, $body:expr, $($variant:ident: $type:ty),*) => {
        match $dtype {
            $($crate::element::DType::$variant => {
                type $T = $type;
                $body
            })*
        }
    };
}

impl DType {
    #[inline]
    pub const fn kind(self) -> Kind {
        match self {
            Self::Bool => Kind::Bool,
            Self::F16 | Self::F32 | Self::F64 => Kind::Float,
            _ => Kind::Int,
        }
    }

    #[inline]
    pub const fn size(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    pub const fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    pub fn holds(self, value: Scalar) -> bool {
        with_element!(self, T => T::from_scalar(value).is_some())
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bits = 8 * self.size();
        match self.kind() {
            Kind::Bool => write!(f, "bool"),
            Kind::Int if self.is_unsigned() => write!(f, "uint{bits}"),
            Kind::Int => write!(f, "int{bits}"),
            Kind::Float => write!(f, "float{bits}"),
        }
    }
}

/// One number, exactly as it was found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Bool(bool),
    Int(i64),
    UInt(u64),
    Float(f64),
}

impl Scalar {
    #[inline]
    pub const fn kind(self) -> Kind {
        match self {
            Self::Bool(_) => Kind::Bool,
            Self::Int(_) | Self::UInt(_) => Kind::Int,
            Self::Float(_) => Kind::Float,
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bool(value) => f.write_str(if value { "True" } else { "False" }),
            Self::Int(value) => write!(f, "{value}"),
            Self::UInt(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

pub trait Element: Pod + PartialEq {
    const DTYPE: DType;

    /// `None` if the value would wrap round, lose a fraction or overflow. Floats round.
    fn from_scalar(value: Scalar) -> Option<Self>;

    fn to_scalar(self) -> Scalar;
}

/// NumPy's bool. Rust's `bool` would be unsound over memory that can hold any byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Flag(pub u8);

impl Element for Flag {
    const DTYPE: DType = DType::Bool;

    #[inline(always)]
    fn from_scalar(value: Scalar) -> Option<Self> {
        u8::from_scalar(value).filter(|&byte| byte <= 1).map(Self)
    }

    #[inline(always)]
    fn to_scalar(self) -> Scalar {
        Scalar::Bool(self.0 != 0)
    }
}

macro_rules! integers {
    ($($type:ty: $dtype:ident as $scalar:ident),*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            #[allow(clippy::cast_possible_truncation)]
            fn from_scalar(value: Scalar) -> Option<Self> {
                match value {
                    Scalar::Bool(value) => Some(value.into()),
                    Scalar::Int(value) => value.try_into().ok(),
                    Scalar::UInt(value) => value.try_into().ok(),
                    // The cast saturates far outside every target; NaN and infinity fail `fract`.
                    Scalar::Float(value) if value.fract() == 0.0 => (value as i128).try_into().ok(),
                    Scalar::Float(_) => None,
                }
            }

            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                Scalar::$scalar(self.into())
            }
        }
    )*};
}

integers!(i8: I8 as Int, i16: I16 as Int, i32: I32 as Int, i64: I64 as Int);
integers!(u8: U8 as Int, u16: U16 as Int, u32: U32 as Int, u64: U64 as UInt);

macro_rules! floats {
    ($($type:ty: $dtype:ident by $round:expr),*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            #[allow(clippy::cast_possible_truncation, clippy::cast_precision_loss)]
            fn from_scalar(value: Scalar) -> Option<Self> {
                let exact: f64 = match value {
                    Scalar::Bool(value) => value.into(),
                    Scalar::Int(value) => value as f64,
                    Scalar::UInt(value) => value as f64,
                    Scalar::Float(value) => value,
                };
                let rounded: Self = $round(exact);
                (rounded.is_infinite() == exact.is_infinite()).then_some(rounded)
            }

            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                Scalar::Float(self.into())
            }
        }
    )*};
}

floats!(f16: F16 by f16::from_f64, f32: F32 by |x| x as f32, f64: F64 by |x| x);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_wraps_or_loses_a_fraction() {
        assert_eq!(u16::from_scalar(Scalar::Int(-100)), None);
        assert_eq!(i64::from_scalar(Scalar::UInt(1 << 63)), None);
        assert_eq!(i64::from_scalar(Scalar::Float(2f64.powi(63))), None);
        assert_eq!(i64::from_scalar(Scalar::Float(0.5)), None);
        assert_eq!(i64::from_scalar(Scalar::Float(f64::NAN)), None);
        assert_eq!(i8::from_scalar(Scalar::Float(-3.0)), Some(-3));
        assert_eq!(Flag::from_scalar(Scalar::Int(2)), None);
    }

    #[test]
    fn floats_keep_infinity_but_never_overflow_to_it() {
        assert_eq!(f32::from_scalar(Scalar::Float(1e300)), None);
        assert_eq!(f16::from_scalar(Scalar::Int(70_000)), None);
        assert_eq!(f32::from_scalar(Scalar::Float(f64::INFINITY)), Some(f32::INFINITY));
    }
}
