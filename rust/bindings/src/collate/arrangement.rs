//! Reads the columns that mark a row's tokens and documents, and has the core place the rows.

use std::sync::Arc;

use fastcollate_core::Error;
use fastcollate_core::documents::{Marks, narrow, numbers_documents, real_runs, split};
use fastcollate_core::error::{try_push, try_vec};
use fastcollate_core::placement::{Lines, Piece, Placement, Side};
use fastcollate_core::shape::check_size;
use fastcollate_core::width::{Padding, Width};

use super::boundaries::block_mask_dims;
use super::options::{Joining, PadOptions};
use super::token_lengths::TokenLengths;
use crate::error::{Failure, Result};
use crate::input::cells::Cells;

/// The rows' `attention_mask`, `seq_lengths` and `position_ids`, if they are used to find the rows'
/// tokens and documents.
#[derive(Default)]
pub struct MarkColumns<'a, 'py> {
    pub attention: Option<&'a Cells<'py>>,
    pub lengths: Option<&'a Cells<'py>>,
    pub positions: Option<&'a Cells<'py>>,
    /// Whether the `attention` of rows that are to be padded numbers their documents.
    pub has_numbered_mask: bool,
    /// Whether the rows bring an (n, n) attention mask, in which case a pack stays on one line.
    pub has_square_mask: bool,
}

/// Where the ids of each row go. Every per-token column follows.
pub struct Arrangement {
    pub tokens: TokenLengths,
    pub placement: Arc<Placement>,
    /// How many documents each row has, if the batch is one of documents and not of rows.
    pub counts: Option<Vec<usize>>,
    /// Whether the rows have `seq_lengths`, or one of them has several documents.
    pub has_packs: bool,
    /// Whether the rows have `seq_lengths` or `position_ids`, so that the rows of another batch may
    /// be packs even if these are not.
    pub may_be_packs: bool,
    /// Whether each row is on its line as it came, but for truncation.
    pub is_as_given: bool,
}

impl Arrangement {
    pub fn new(
        options: &PadOptions<'_>,
        ids: Option<&Cells<'_>>,
        tokens: TokenLengths,
        marks: &MarkColumns<'_, '_>,
    ) -> Result<Self> {
        let must_search = options.joining.is_some() || options.unpadding.is_some();
        let may_be_packs = marks.lengths.is_some() || marks.positions.is_some();
        if must_search || may_be_packs || marks.has_numbered_mask {
            let (pieces, counts) = find_documents(options, ids, &tokens, marks)?;
            let has_packs = marks.lengths.is_some() || counts.iter().any(|&count| count > 1);
            if must_search || has_packs {
                let (sharing, width, side) = match options.joining {
                    Some(joining) => joined(joining, options, may_be_packs),
                    None if has_packs && !marks.has_square_mask => {
                        (Lines::PerDocument, options.width.clone(), options.side)
                    }
                    None => (Lines::PerRow, options.width.clone(), options.side),
                };
                let placement = Placement::new(tokens.name(), pieces, sharing, &width, side)?;
                if options.joining.is_some_and(|joining| joining.has_block_mask) {
                    block_mask_dims(&placement)?;
                }
                let is_by_document = options.joining.is_some() || sharing == Lines::PerDocument;
                let (placement, counts) = (Arc::new(placement), is_by_document.then_some(counts));
                return Ok(Self {
                    tokens,
                    placement,
                    counts,
                    has_packs,
                    may_be_packs,
                    is_as_given: false,
                });
            }
        }
        let (mut pieces, mut scratch) = (try_vec(tokens.lengths.len())?, Vec::new());
        for (row, &length) in tokens.lengths.iter().enumerate() {
            let take = match (options.cut.filter(|cut| length > cut.limit), marks.attention) {
                (None, _) => 0..length,
                (Some(cut), None) => cut.kept(length, &(0..length)),
                (Some(cut), Some(mask)) => {
                    let runs = real_runs(mask.integers(row, &mut scratch)?);
                    cut.kept(length, &runs.reduce(|all, run| all.start..run.end).unwrap_or(0..0))
                }
            };
            pieces.push(Piece::new(row, take));
        }
        let placement =
            Placement::new(tokens.name(), pieces, Lines::PerRow, &options.width, options.side)?;
        let placement = Arc::new(placement);
        Ok(Self {
            tokens,
            placement,
            counts: None,
            has_packs: false,
            may_be_packs,
            is_as_given: true,
        })
    }

    /// Whether a row that is on its line as it came has lost items to truncation.
    pub fn is_cut(&self) -> bool {
        let is_cut = |piece: &Piece| piece.take.len() < self.tokens.lengths[piece.row];
        self.is_as_given && self.placement.pieces().iter().any(is_cut)
    }

    /// Returns the labels' placement, or else the first row whose labels don't fit its tokens.
    ///
    /// A row has a label for each of its positions or, if it came padded, for each real token.
    pub fn for_labels(
        &self,
        labels: &Cells<'_>,
        attention: Option<&Cells<'_>>,
    ) -> Result<std::result::Result<Arc<Placement>, usize>> {
        if self.tokens.is_aligned(labels) {
            return Ok(Ok(self.placement.clone()));
        }
        let (mut scratch, mut unaligned) = (Vec::new(), None);
        let placement = self.placement.for_parts(|row| {
            let (shape, whole) = (labels.shapes[row], 0..self.tokens.lengths[row]);
            let mut runs = Vec::new();
            match attention.filter(|_| shape.length() != whole.len()) {
                Some(mask) => real_runs(mask.integers(row, &mut scratch)?)
                    .try_for_each(|run| try_push(&mut runs, run))?,
                None => runs.push(whole),
            }
            if shape.depth() == 0
                || shape.length() != runs.iter().map(ExactSizeIterator::len).sum::<usize>()
            {
                unaligned = unaligned.or(Some(row));
            }
            Ok::<_, Failure>(runs)
        })?;
        Ok(unaligned.map_or(Ok(Arc::new(placement)), Err))
    }
}

/// Whether some row's mask numbers its documents, like `[1, 1, 1, 2, 2]`. A mask of fractions does
/// not.
pub fn is_numbered(mask: &Cells<'_>) -> bool {
    let mut scratch = Vec::new();
    (0..mask.shapes.len()).any(|row| mask.integers(row, &mut scratch).is_ok_and(numbers_documents))
}

pub fn joined(
    joining: Joining,
    options: &PadOptions<'_>,
    may_be_packs: bool,
) -> (Lines, Width, Side) {
    let sharing = match joining.capacity {
        _ if joining.is_per_row => Lines::PerRow,
        None => Lines::One,
        // Two short packs might fit one line, and the shape would then change from batch to batch.
        Some(_) if may_be_packs => Lines::PerRow,
        Some(capacity) => Lines::Filled(capacity),
    };
    let padding = joining.capacity.map_or(Padding::Longest, Padding::Capacity);
    (sharing, Width { padding, multiple_of: options.width.multiple_of }, Side::Right)
}

fn read<'a>(
    cells: Option<&Cells<'_>>,
    row: usize,
    scratch: &'a mut Vec<i64>,
) -> Result<Option<&'a [i64]>> {
    cells.map(|cells| cells.integers(row, scratch)).transpose()
}

/// The pieces of all documents, and how many documents each row has.
fn find_documents(
    options: &PadOptions<'_>,
    ids: Option<&Cells<'_>>,
    tokens: &TokenLengths,
    columns: &MarkColumns<'_, '_>,
) -> Result<(Vec<Piece>, Vec<usize>)> {
    check_size(tokens.name(), &[tokens.lengths.iter().copied().fold(0, usize::saturating_add)])?;
    if let Some(lengths) = columns.lengths {
        check_size(&lengths.name, &[lengths.lengths().fold(0, usize::saturating_add)])?;
        if let Some(row) = lengths.shapes.iter().position(|shape| shape.depth() != 1) {
            let found = lengths.shapes[row];
            let problem = format!(
                "{found}, not a list of lengths; give the length of each document in the row"
            );
            return Err(Error::cell(row, &lengths.name, problem).into());
        }
    }
    let rows = tokens.lengths.len();
    let (mut pieces, mut counts) = (try_vec(rows)?, try_vec(rows)?);
    let [for_ids, for_attention, for_lengths, for_positions] = &mut [const { Vec::new() }; 4];
    let trimming = ids.zip(options.removed_token());
    for (row, &length) in tokens.lengths.iter().enumerate() {
        let marks = Marks {
            attention: read(columns.attention, row, for_attention)?,
            lengths: read(columns.lengths, row, for_lengths)?,
            positions: read(columns.positions, row, for_positions)?,
        };
        let first = pieces.len();
        counts.push(split(row, length, marks, &mut pieces)?);
        // Where a mask shows the padding, pad ids that it leaves are real tokens.
        if let Some((ids, pad)) =
            trimming.filter(|_| !marks.attention.is_some_and(|m| m.contains(&0)))
        {
            let ids = ids.integers(row, for_ids)?;
            narrow(&mut pieces[first..], |document, _| pad.tokens(&ids[document[0].take.clone()]));
        }
    }
    if let Some(cut) = options.cut {
        cut.apply(&mut pieces);
    }
    Ok((pieces, counts))
}
