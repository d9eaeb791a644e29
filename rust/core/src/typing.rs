//! Chooses a column's dtype from what its cells hold and what the framework expects.

use crate::element::{DType, Kind, Scalar};

/// What a cell's numbers came in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leaf {
    Python(Kind),
    NumPyScalar(DType),
    Array(DType),
    Tensor(DType),
}

impl Leaf {
    pub fn kind(self) -> Kind {
        match self {
            Self::Python(kind) => kind,
            Self::NumPyScalar(dtype) | Self::Array(dtype) | Self::Tensor(dtype) => dtype.kind(),
        }
    }
}

/// How a column's dtype follows from its cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Typing {
    /// Arrays and tensors count as lists of Python numbers.
    Plain,
    /// Arrays and tensors keep their dtype.
    Keep,
    /// As the framework reads a list of arrays: it keeps their dtype, but see `keeps_ints`.
    Listed,
    /// Class indices: the long type, unless some value has a fraction.
    Classes,
    /// The long type for integers and bools, float32 for floats.
    Targets,
    /// This dtype or an error.
    Exactly(DType),
}

impl Typing {
    /// Whether `1.0` may be stored as an integer, and `1` as a bool.
    pub fn coerces(self) -> bool {
        matches!(self, Self::Classes | Self::Exactly(_))
    }
}

/// A framework's dtypes.
#[derive(Clone, Copy, Debug)]
pub struct Dtypes {
    /// What a Python integer becomes.
    pub int: DType,
    /// The widest integer. Where that is 32 bits (JAX), no type is wider.
    pub long: DType,
    /// What a Python float becomes.
    pub float: DType,
    /// Whether NumPy's integers keep their type inside a list. TensorFlow takes them for Python's.
    pub keeps_ints: bool,
}

impl Dtypes {
    /// The first guess, from each cell's first number. Later numbers may call for [`Self::widen`].
    pub fn choose(self, typing: Typing, leaves: &[Leaf]) -> DType {
        let of_leaf = |leaf: Leaf| match (typing, leaf) {
            (Typing::Targets, _) if leaf.kind() == Kind::Float => DType::F32,
            (Typing::Targets, _) => self.long,
            (Typing::Keep, Leaf::Array(dtype) | Leaf::Tensor(dtype)) => dtype,
            _ if leaf.kind() == Kind::Int && !self.keeps_ints => self.int,
            (_, Leaf::NumPyScalar(dtype))
            | (Typing::Listed, Leaf::Array(dtype) | Leaf::Tensor(dtype)) => dtype,
            _ => self.of_kind(leaf.kind()),
        };
        match typing {
            Typing::Exactly(dtype) => dtype,
            Typing::Classes => self.long,
            _ => self.cap(leaves.iter().copied().map(of_leaf).reduce(promote).unwrap_or(self.int)),
        }
    }

    /// The dtype to try next after `dtype` could not take `value`, if there is one.
    pub fn widen(self, typing: Typing, dtype: DType, value: Scalar) -> Option<DType> {
        let wider = match (typing, dtype.kind(), value.kind()) {
            (Typing::Exactly(_), ..) => return None,
            (_, Kind::Float, _) => promote(dtype, DType::F32),
            (Typing::Targets, _, Kind::Float) => DType::F32,
            (_, _, Kind::Float) => self.float,
            (_, Kind::Bool, _) => self.int,
            _ => self.long,
        };
        (wider != dtype).then_some(wider)
    }

    fn of_kind(self, kind: Kind) -> DType {
        match kind {
            Kind::Bool => DType::Bool,
            Kind::Int => self.int,
            Kind::Float => self.float,
        }
    }

    fn cap(self, dtype: DType) -> DType {
        match (self.long, dtype) {
            (DType::I32, DType::I64) => DType::I32,
            (DType::I32, DType::U64) => DType::U32,
            (DType::I32, DType::F64) => DType::F32,
            _ => dtype,
        }
    }
}

/// A type for both. Unlike in NumPy, two integer types never make a float.
fn promote(a: DType, b: DType) -> DType {
    let (low, high) = if (a.kind(), a.size()) <= (b.kind(), b.size()) { (a, b) } else { (b, a) };
    match (low.kind(), high) {
        (Kind::Int, DType::F16) => DType::F32,
        (Kind::Int, _) if high.kind() == Kind::Int && low.is_unsigned() != high.is_unsigned() => {
            let (unsigned, signed) = if low.is_unsigned() { (low, high) } else { (high, low) };
            let size = signed.size().max(2 * unsigned.size());
            [DType::I16, DType::I32].into_iter().find(|d| d.size() == size).unwrap_or(DType::I64)
        }
        _ => high,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const JAX: Dtypes =
        Dtypes { int: DType::I32, long: DType::I32, float: DType::F32, keeps_ints: true };

    #[test]
    fn mixed_signs_promote_to_a_signed_integer() {
        assert_eq!(promote(DType::U8, DType::I8), DType::I16);
        assert_eq!(promote(DType::I32, DType::U16), DType::I32);
        assert_eq!(promote(DType::U64, DType::I8), DType::I64);
    }

    #[test]
    fn a_framework_without_64_bits_gets_none() {
        assert_eq!(JAX.choose(Typing::Keep, &[Leaf::Array(DType::F64)]), DType::F32);
        assert_eq!(JAX.widen(Typing::Keep, DType::I32, Scalar::Int(1 << 40)), None);
    }
}
