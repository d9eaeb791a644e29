//! What is known of a column from its name. Python reads this table too.

pub const IDS: &str = "input_ids";
pub const ATTENTION: &str = "attention_mask";
pub const TOKEN_TYPES: &str = "token_type_ids";
pub const MEDIA_TYPES: &str = "mm_token_type_ids";
pub const LABELS: &str = "labels";
/// For each token the next one. transformers' losses prefer them to the labels.
pub const SHIFT_LABELS: &str = "shift_labels";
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
    /// Padded with the ids if it is as long as they are, and else stacked if it has their width.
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

pub const TABLE: [Known; 19] = [
    known(ATTENTION, Role::Tokenizer, 0),
    Known { name: TOKEN_TYPES, role: Role::Tokenizer, pad: Pad::TokenType },
    known("special_tokens_mask", Role::Tokenizer, 1),
    known(LABELS, Role::Labels, IGNORE),
    known("label", Role::Labels, IGNORE),
    known("label_ids", Role::Labels, IGNORE),
    known("assistant_masks", Role::LossMask, 0),
    known("completion_mask", Role::LossMask, 0),
    known(SHIFT_LABELS, Role::PerToken, IGNORE),
    known(POSITIONS, Role::PerToken, 0),
    known(MEDIA_TYPES, Role::PerToken, 0),
    known("grounding_indices", Role::PerToken, -1),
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

/// Whether the name says that a column's integers are a loss's targets, as `ner_labels` does.
pub fn are_labels(name: &str) -> bool {
    let stem = name.strip_suffix("_ids").unwrap_or(name);
    matches!(stem.rsplit('_').next(), Some("label" | "labels"))
}

/// Whether the name leaves that open. A model may as well embed `pos_tags`, and losses differ in
/// the value that they skip among `targets`.
pub fn may_be_labels(name: &str) -> bool {
    const TARGETS: [&str; 6] = ["label", "labels", "tag", "tags", "target", "targets"];
    const ABOUT_TARGETS: [&str; 5] = ["mask", "masks", "weight", "weights", "positions"];
    let (mut words, last) = (name.split('_'), name.rsplit('_').next().unwrap_or(name));
    words.any(|word| TARGETS.contains(&word)) && !ABOUT_TARGETS.contains(&last)
}

/// The value by which a column takes a token out of the loss.
pub fn untrained_value(name: &str) -> Option<i64> {
    if are_labels(name) { Some(IGNORE) } else { (role(name) == Some(Role::LossMask)).then_some(0) }
}

/// Whether a column in which another library marks a pack's documents shows more than one.
pub fn foreign_boundaries(name: &str) -> Option<fn(&[i64]) -> bool> {
    match name {
        "seq_idx" | "sequence_id" => Some(|numbers| numbers.iter().any(|&n| n > numbers[0].max(0))),
        "cu_seq_lens_q" | "cu_seqlens" | "seq_boundaries" => Some(|offsets| offsets.len() > 2),
        "seq_lens" | "doc_lens" => Some(|lengths| lengths.iter().filter(|&&n| n > 0).count() > 1),
        _ => None,
    }
}
