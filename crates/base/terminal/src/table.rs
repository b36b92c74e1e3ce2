//! Columns of text.

/// Aligns `rows`, which are all as long. The first `left` columns go to the left, and the rest to the right.
pub fn align<Row: AsRef<[Cell]>, Cell: AsRef<str>>(rows: &[Row], left: usize) -> String {
    let mut widths = vec![0; rows.first().map_or(0, |row| row.as_ref().len())];
    for row in rows {
        for (cell, width) in row.as_ref().iter().zip(&mut widths) {
            *width = cell.as_ref().chars().count().max(*width);
        }
    }
    let (spaces, mut text) = (" ".repeat(widths.iter().sum()), String::new());
    for row in rows {
        for (column, (cell, width)) in row.as_ref().iter().zip(&widths).enumerate() {
            let cell = cell.as_ref();
            let gap = &spaces[..width - cell.chars().count()];
            text.extend(if column < left {
                [cell, gap, "  "]
            } else {
                [gap, cell, "  "]
            });
        }
        text.truncate(text.trim_end_matches(' ').len());
        text.push('\n');
    }
    text
}
