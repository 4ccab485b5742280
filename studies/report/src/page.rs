//! The frame and style that all pages share.

use manynode_figures::format::printable;
use maud::{DOCTYPE, Markup, PreEscaped, html};

/// One HTML file that has no scripts and loads nothing, written from the top down. All text is shown as it
/// is given, whatever markup it holds.
pub struct Page {
    title: String,
    parts: Vec<Markup>,
}

/// A plot on a [`Page`].
#[derive(Clone)]
pub struct Figure {
    /// What stands above it.
    pub caption: String,
    /// From `manynode_figures::plots`.
    pub svg: String,
}

impl Page {
    /// A page with nothing but that title.
    pub fn new(title: &str) -> Self {
        Self { title: printable(title), parts: Vec::new() }
    }

    /// Adds the answer that the reader came for, in a box.
    pub fn verdict(&mut self, text: &str) {
        self.parts.push(html! { p.recommendation { (printable(text)) } });
    }

    /// Starts a section.
    pub fn heading(&mut self, text: &str) {
        self.parts.push(html! { h2 { (printable(text)) } });
    }

    /// Adds plain text.
    pub fn paragraph(&mut self, text: &str) {
        self.parts.push(html! { p { (printable(text)) } });
    }

    /// Adds text in the colour of a warning.
    pub fn note(&mut self, text: &str) {
        self.parts.push(html! { p.note { (printable(text)) } });
    }

    /// Adds a table whose first row is its head. The first `text_columns` are set left and may wrap, and the
    /// others are set right.
    pub fn table(&mut self, rows: &[Vec<String>], text_columns: usize) {
        let Some((head, body)) = rows.split_first() else { return };
        let class = |column: usize| (column < text_columns).then_some("text");
        self.parts.push(html! {
            div.scrolls { table {
                thead { tr {
                    @for (at, cell) in head.iter().enumerate() { th class=[class(at)] { (printable(cell)) } }
                } }
                tbody { @for row in body { tr {
                    @for (at, cell) in row.iter().enumerate() { td class=[class(at)] { (printable(cell)) } }
                } } }
            } }
        });
    }

    /// Adds plots side by side, as far as there is room.
    pub fn figures<'a>(&mut self, figures: impl IntoIterator<Item = &'a Figure>) {
        self.parts.push(html! { div.figures { (each(figures)) } });
    }

    /// Adds more of them to a row.
    pub fn small_figures<'a>(&mut self, figures: impl IntoIterator<Item = &'a Figure>) {
        self.parts.push(html! { div.figures.small { (each(figures)) } });
    }

    /// Adds small plots under a title, on which a click folds or unfolds them.
    pub fn panels<'a>(
        &mut self,
        title: &str,
        is_open: bool,
        figures: impl IntoIterator<Item = &'a Figure>,
    ) {
        self.parts.push(html! {
            details open[is_open] {
                summary { (printable(title)) }
                div.figures.small { (each(figures)) }
            }
        });
    }

    /// The text of the file.
    pub fn html(&self) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:";
                    link rel="icon" href="data:,";
                    title { (self.title) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    h1 { (self.title) }
                    @for part in &self.parts { (part) }
                }
            }
        };
        page.into_string()
    }
}

fn each<'a>(figures: impl IntoIterator<Item = &'a Figure>) -> Markup {
    html! {
        @for Figure { caption, svg } in figures {
            figure { figcaption { (printable(caption)) } (PreEscaped(svg)) }
        }
    }
}
