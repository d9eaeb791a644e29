//! What is known of a column from its name. Python reads this table too.

pub const IDS: &str = "input_ids";
pub const ATTENTION: &str = "attention_mask";
pub const TOKEN_TYPES: &str = "token_type_ids";
pub const MEDIA_TYPES: &str = "mm_token_type_ids";
pub const LABELS: &str = "labels";
pub const POSITIONS: &str = "position_ids";
pub const SEQ_LENGTHS: &str = "seq_lengths";
/// The label that a loss skips.
pub const IGNORE: i64 = -100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Made by a tokenizer, and padded by its `pad`. It has a value for each token, or is wrong.
    Tokenizer,
    /// 0 for each token that gets no loss. It has a value for each token, or is wrong.
    LossMask,
    /// Padded with the ids if it is as long as they are, and else stacked.
    PerToken,
    /// One for each token or for each row, or a sequence of its own.
    Labels,
    /// Padded with the labels.
    Decoder,
    /// The lengths of the documents in a pack.
    Lengths,
    /// Positions in a document, padded separately.
    Positions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pad {
    /// The tokenizer's `pad_token_id`.
    Token,
    /// The tokenizer's `pad_token_type_id`.
    TokenType,
    Value(i64),
}

#[derive(Clone, Copy, Debug)]
pub struct Known {
    pub name: &'static str,
    pub role: Role,
    pub pad: Pad,
}

const fn known(name: &'static str, role: Role, pad: i64) -> Known {
    Known { name, role, pad: Pad::Value(pad) }
}

pub const TABLE: [Known; 17] = [
    known(ATTENTION, Role::Tokenizer, 0),
    Known { name: TOKEN_TYPES, role: Role::Tokenizer, pad: Pad::TokenType },
    known("special_tokens_mask", Role::Tokenizer, 1),
    known(LABELS, Role::Labels, IGNORE),
    known("label", Role::Labels, IGNORE),
    known("label_ids", Role::Labels, IGNORE),
    known("assistant_masks", Role::LossMask, 0),
    known("completion_mask", Role::LossMask, 0),
    known(POSITIONS, Role::PerToken, 0),
    known(MEDIA_TYPES, Role::PerToken, 0),
    known("offset_mapping", Role::PerToken, 0),
    known("word_ids", Role::PerToken, -1),
    Known { name: "decoder_input_ids", role: Role::Decoder, pad: Pad::Token },
    known("decoder_attention_mask", Role::Decoder, 0),
    known("decoder_position_ids", Role::Decoder, 0),
    known(SEQ_LENGTHS, Role::Lengths, 0),
    known("chinese_ref", Role::Positions, -1),
];

pub fn find(name: &str) -> Option<Known> {
    TABLE.into_iter().find(|known| known.name == name)
}

pub fn role(name: &str) -> Option<Role> {
    find(name).map(|known| known.role)
}

/// What `None` stands for inside a cell. A tokenizer's `word_ids()` has it for special tokens.
pub fn none_value(name: &str) -> Option<i64> {
    (name == "word_ids").then_some(-1)
}

/// Whether a column's lists are meant as numbers even if they start with `None`.
pub fn is_numeric(name: &str) -> bool {
    name != "label" && find(name).is_some() || name.ends_with("_mask")
}

/// Whether a column's values index an embedding, so that NaN among them can only be a missing one.
pub fn are_ids(name: &str) -> bool {
    [IDS, TOKEN_TYPES, POSITIONS].iter().any(|ids| name.ends_with(ids))
}

/// The value by which a column takes a token out of the loss.
pub fn untrained_value(name: &str) -> Option<i64> {
    match find(name)? {
        Known { role: Role::Labels | Role::LossMask, pad: Pad::Value(pad), .. } => Some(pad),
        _ => None,
    }
}
