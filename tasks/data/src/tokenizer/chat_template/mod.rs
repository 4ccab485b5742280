//! Renders conversations as `apply_chat_template` of `transformers` does.

mod bounds;
mod json;
mod tags;

use std::path::PathBuf;

use manynode_base::{Error, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind, Value};

use super::added_tokens::SPECIAL;
use super::files::{Files, SETTINGS, TEMPLATE, token_text};
use crate::Problem;

/// The instructions, or blocks of 64 bytes, that one rendering may take. A turn takes a few hundred.
const FUEL: u64 = 5_000_000;
/// The day that templates are told, since a run's data must not depend on when it starts. It is the one
/// that Llama 3 falls back on.
const TODAY: [(&str, &str); 8] = [
    ("%Y", "2024"),
    ("%y", "24"),
    ("%m", "07"),
    ("%B", "July"),
    ("%b", "Jul"),
    ("%d", "26"),
    ("%-d", "26"),
    ("%A", "Friday"),
];

/// How a model expects a conversation to be written.
pub struct ChatTemplate {
    environment: Environment<'static>,
    /// The file that holds it.
    path: PathBuf,
    /// Differs between any two that may give other text.
    pub(crate) recipe: String,
}

impl ChatTemplate {
    /// `None` if the files of a tokenizer have none.
    pub(super) fn of(files: &Files) -> Result<Option<Self>> {
        let Some((file, source)) = find_source(files)? else { return Ok(None) };
        let path = files.path.with_file_name(file);
        let mut recipe = source.clone();
        let mut environment = Environment::new();
        for file in SETTINGS.iter().rev() {
            let settings = files.json(file)?;
            for key in SPECIAL {
                if let Some(token) = token_text(&settings[key]) {
                    environment.add_global(key, token);
                    recipe.push_str(&format!("\n{key} {token}"));
                }
            }
        }
        environment.set_fuel(Some(FUEL));
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", json::to_json);
        // Python cannot iterate over `None`, and templates tell by that whether they have tools.
        environment
            .add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function(bounds::CHECK, bounds::checked);
        environment.add_function("raise_exception", |message: String| {
            Err::<Value, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: String| {
            TODAY.iter().fold(format, |text, (code, value)| text.replace(code, value))
        });
        let refuse =
            |error| Error::input(&path, format!("has a chat template that {}", describe(&error)));
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(refuse)?);
        environment.add_template_owned(TEMPLATE, tags::rewritten(&source)).map_err(refuse)?;
        Ok(Some(Self { environment, path, recipe }))
    }

    /// A user's `question`, and what opens the answer to it.
    pub fn prompt(&self, question: &str) -> Result<String> {
        let message = Value::from_pairs([("role", "user"), ("content", question)]);
        let text = self.render(&[message], &Value::from(()), true);
        text.map_err(|problem| Error::input("the prompt", problem))
    }

    /// The text of `messages`, perhaps followed by what opens an answer.
    pub(crate) fn render(
        &self,
        messages: &[Value],
        tools: &Value,
        opens_answer: bool,
    ) -> std::result::Result<String, Problem> {
        let variables = Value::from_pairs([
            ("messages", Value::from(messages)),
            ("tools", tools.clone()),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(opens_answer)),
        ]);
        let template = self.environment.get_template(TEMPLATE);
        template.and_then(|template| template.render(variables)).map_err(|error| {
            let path = self.path.display();
            format!("cannot be rendered: the chat template in {path} {}", describe(&error))
        })
    }
}

/// The name of the file with the template, and the template.
fn find_source(files: &Files) -> Result<Option<(&'static str, String)>> {
    if let Some(source) = files.texts.get(TEMPLATE) {
        return Ok(Some((TEMPLATE, source.clone())));
    }
    let settings = files.json(SETTINGS[0])?;
    let stored = &settings["chat_template"];
    let default = stored.as_array().into_iter().flatten().find(|it| it["name"] == "default");
    let source = default.map_or(stored, |named| &named["template"]).as_str();
    Ok(source.map(|source| (SETTINGS[0], source.into())))
}

/// What has gone wrong, to follow "the template".
fn describe(error: &minijinja::Error) -> String {
    // An error inside a macro or an include is wrapped in others.
    if let Some(cause) = std::error::Error::source(error).and_then(|cause| cause.downcast_ref()) {
        return describe(cause);
    }
    let line = error.line().unwrap_or(1);
    match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => {
            format!("loops at its line {line}, past the limit of {FUEL} steps")
        }
        (ErrorKind::InvalidOperation, Some(detail)) => {
            format!("fails at its line {line}: {detail}")
        }
        (kind, Some(detail)) => format!("fails at its line {line}: {kind}: {detail}"),
        (kind, None) => format!("fails at its line {line}: {kind}"),
    }
}
