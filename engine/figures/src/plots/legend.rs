//! The names of a chart's lines, and the colours and markers that tell them apart.

use plotters::prelude::*;

use super::{COLOURS, Canvas, Drawn, FONT, LINE_HEIGHT, Line, MARGIN, WIDTH, text};

const STROKE_LENGTH: u32 = 56;
/// From the start of an entry's stroke to that of its name.
const INDENT: u32 = STROKE_LENGTH + 14;
const COLUMN_GAP: u32 = 40;
/// A longer name loses its middle.
pub(super) const MOST_LINES_OF_A_NAME: usize = 5;

/// Names in as many columns as the longest allows.
pub(super) struct Legend {
    entries: Vec<Entry>,
    column_width: u32,
}

struct Entry {
    style: usize,
    name: Vec<String>,
}

impl Legend {
    pub(super) fn of(lines: &[Line]) -> Self {
        let room = WIDTH - 2 * MARGIN - INDENT;
        let entry = |line: &Line| Entry {
            style: line.style,
            name: text::wrapped(&line.label, room, FONT.1, MOST_LINES_OF_A_NAME),
        };
        let entries: Vec<_> = lines.iter().map(entry).collect();
        let widest = lines.iter().map(|line| text::width(&line.label, FONT.1)).max().unwrap_or(0);
        Self { entries, column_width: INDENT + widest + COLUMN_GAP }
    }

    fn rows(&self) -> impl Iterator<Item = &[Entry]> {
        let columns = (WIDTH - 2 * MARGIN + COLUMN_GAP) / self.column_width;
        self.entries.chunks(columns.max(1) as usize)
    }

    pub(super) fn height(&self) -> u32 {
        self.rows().map(height_of_row).sum::<u32>() + MARGIN
    }

    pub(super) fn draw(&self, canvas: &Canvas) -> Drawn {
        let mut top = 0;
        for row in self.rows() {
            for (column, Entry { style, name }) in (0..).zip(row) {
                let left = (MARGIN + column * self.column_width) as i32;
                let middle = (top + LINE_HEIGHT / 2) as i32;
                let ends = [(left, middle), (left + STROKE_LENGTH as i32, middle)];
                canvas.draw(&PathElement::new(ends, colour(*style).stroke_width(5)))?;
                marker(canvas, *style, (left + STROKE_LENGTH as i32 / 2, middle))?;
                write(canvas, name, (left + INDENT as i32, top as i32))?;
            }
            top += height_of_row(row);
        }
        Ok(())
    }
}

fn height_of_row(row: &[Entry]) -> u32 {
    LINE_HEIGHT * row.iter().map(|entry| entry.name.len()).max().unwrap_or(0) as u32
}

/// Lines of text, from their upper left corner.
pub(super) fn write(canvas: &Canvas, lines: &[String], (left, top): (i32, i32)) -> Drawn {
    for (index, line) in (0..).zip(lines) {
        canvas.draw(&Text::new(
            line.as_str(),
            (left, top + 14 + index * LINE_HEIGHT as i32),
            FONT,
        ))?;
    }
    Ok(())
}

pub(super) fn colour(style: usize) -> RGBColor {
    COLOURS[style % COLOURS.len()]
}

/// Seven colours and five shapes give 35 styles, and neighbours differ in both.
pub(super) fn marker(canvas: &Canvas, style: usize, (x, y): (i32, i32)) -> Drawn {
    let corners: &[(i32, i32)] = match style % 5 {
        0 => return Ok(canvas.draw(&Circle::new((x, y), 11, colour(style).filled()))?),
        1 => &[(-10, -10), (10, -10), (10, 10), (-10, 10)],
        2 => &[(0, -15), (14, 10), (-14, 10)],
        3 => &[(0, -15), (14, 0), (0, 15), (-14, 0)],
        _ => &[(0, 15), (14, -10), (-14, -10)],
    };
    Ok(canvas.draw(&Polygon::new(
        Vec::from_iter(corners.iter().map(|(dx, dy)| (x + dx, y + dy))),
        colour(style),
    ))?)
}
