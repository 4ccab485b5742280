//! A record with `messages`, or with `prompt` and `completion`.

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::Problem;

pub(super) const MESSAGES: &str = "messages";
pub(super) const PROMPT: &str = "prompt";
pub(super) const COMPLETION: &str = "completion";
pub(super) const TOOLS: &str = "tools";
const WEIGHT: &str = "weight";
const ASSISTANT: &str = "assistant";
/// A template would write any other as it is, and a misspelt assistant's turn would go unlearnt.
const ROLES: [&str; 7] = ["system", "developer", "user", ASSISTANT, "tool", "function", "ipython"];

/// What a chat template is given.
pub(super) struct Conversation {
    /// Each has a known `role`, and text as its `content`.
    pub(super) messages: Vec<Value>,
    /// A list, or none.
    pub(super) tools: Value,
}

impl Conversation {
    /// `field` holds the messages, unless the record has a prompt and a completion.
    pub(super) fn of(record: &Value, field: &str) -> Result<Self, Problem> {
        let inner = || field.split('.').try_fold(record.clone(), |value, name| get(&value, name));
        let messages =
            match (get(record, field).or_else(inner), get(record, PROMPT), get(record, COMPLETION))
            {
                (Some(messages), ..) => list_of(&messages)
                    .ok_or_else(|| format!("has no list of messages in `{field}`"))?,
                (None, Some(prompt), Some(completion)) => {
                    [turns(&prompt, PROMPT, "user")?, turns(&completion, COMPLETION, ASSISTANT)?]
                        .concat()
                }
                _ => {
                    return Err(format!(
                        "has neither `{field}` nor both `{PROMPT}` and `{COMPLETION}`"
                    ));
                }
            };
        if messages.is_empty() {
            return Err("has no messages".into());
        }
        let check = |(index, message)| {
            checked(message)
                .map_err(|problem| format!("is no conversation: message {} {problem}", index + 1))
        };
        let messages = messages.iter().enumerate().map(check).collect::<Result<_, _>>()?;
        Ok(Self { messages, tools: tools_of(record)? })
    }

    pub(super) fn content(&self, turn: usize) -> String {
        get(&self.messages[turn], "content").unwrap_or_default().to_string()
    }

    /// The places of the assistant's turns. One that opens the conversation answers nothing, and one of
    /// weight 0 is only context.
    pub(super) fn answers(&self) -> impl Iterator<Item = usize> {
        let is_answer = |&turn: &usize| {
            let message = &self.messages[turn];
            get(message, "role") == Some(ASSISTANT.into()) && get(message, WEIGHT) != Some(0.into())
        };
        (1..self.messages.len()).filter(is_answer)
    }
}

/// Null counts as absent, since Parquet gives every message the fields that any has.
fn get(object: &Value, name: &str) -> Option<Value> {
    object.get_attr(name).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

fn list_of(value: &Value) -> Option<Vec<Value>> {
    value.try_iter().ok().filter(|_| value.kind() == ValueKind::Seq).map(Vec::from_iter)
}

/// A prompt or a completion: messages, or the text of one in this `role`.
fn turns(value: &Value, field: &str, role: &str) -> Result<Vec<Value>, Problem> {
    match value.as_str() {
        Some(text) => Ok(vec![Value::from_pairs([("role", role), ("content", text)])]),
        None => list_of(value).ok_or_else(|| format!("has neither text nor messages in `{field}`")),
    }
}

/// The message without null fields, and with its content as one text.
fn checked(message: &Value) -> Result<Value, Problem> {
    let role = get(message, "role");
    let Some(role) = role.as_ref().and_then(Value::as_str) else {
        return Err("has no `role`; each must be an object with `role` and `content`".into());
    };
    if !ROLES.contains(&role) {
        return Err(format!("has the role `{role:.40}`, which is none of {}", ROLES.join(", ")));
    }
    if get(message, WEIGHT)
        .is_some_and(|weight| weight != Value::from(0) && weight != Value::from(1))
    {
        return Err(format!("has a `{WEIGHT}` that is neither 0 nor 1"));
    }
    let content = match get(message, "content") {
        Some(content) => text_of(&content).ok_or("has a `content` that is not text")?,
        None if get(message, "tool_calls").is_some() => String::new(),
        None => return Err("has no `content`".into()),
    };
    let names = message.try_iter().into_iter().flatten();
    let fields = names.filter_map(|name| Some((name.clone(), get(message, name.as_str()?)?)));
    Ok(Value::from_pairs(fields.chain([("content".into(), content.into())])))
}

/// Content is text, or a list of parts such as `{"type": "text", "text": "Hello"}`.
fn text_of(content: &Value) -> Option<String> {
    match list_of(content) {
        Some(parts) => {
            parts.iter().map(|part| get(part, "text")?.as_str().map(String::from)).collect()
        }
        None => content.as_str().map(String::from),
    }
}

/// Parquet has no type for any JSON, so data sets keep their tools as its text.
fn tools_of(record: &Value) -> Result<Value, Problem> {
    let Some(mut tools) = get(record, TOOLS) else { return Ok(Value::from(())) };
    if let Some(json) = tools.as_str() {
        tools = serde_json::from_str(json).unwrap_or_default();
    }
    if tools.kind() == ValueKind::Seq {
        Ok(tools)
    } else {
        Err(format!("has no list in `{TOOLS}`"))
    }
}
