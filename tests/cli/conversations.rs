//! Conversations, against what `transformers` makes of them in `tests/reference/conversations`.

use std::path::Path;

use burn::tensor::Device;
use manynode::Dataset;
use manynode::data::{DataKind, DataRequest, Loaded, Sequences, Tokenizer, Windows};
use manynode::settings::{Section, Settings, toml};
use manynode_data::kinds::Text;
use manynode_testkit::{Test, assert_close, gpu_name, tests};
use serde_json::{Value, json};

use crate::inputs::Inputs;
use crate::resuming::copy_folder;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: packed_conversations_have_the_loss_that_each_has_alone,
        unequal_nodes_and_micro_batches_take_the_step_of_one_large_batch;
        Cpu: what_is_cut_for_length_is_counted,
        padding_is_no_part_of_the_experts_load_or_balancing_loss,
        reasoning_and_tools_are_written_as_python_writes_them,
        a_system_message_stays_where_the_template_drops_it_after_an_answer,
        a_window_has_one_clients_conversations_and_none_is_in_both_sets,
        a_record_with_text_too_is_text_unless_answers_are_asked_for,
        a_record_whose_text_is_null_is_a_conversation,
        a_malformed_conversation_is_refused_with_its_line,
        a_template_that_fails_or_loops_is_refused_with_its_line,
        tojson_takes_the_options_of_json_dumps,
        a_template_can_fill_neither_the_memory_nor_the_stack,
        checking_its_values_leaves_a_templates_text_as_it_is,
    ]
}

const TEMPLATE: &str = "models/llama/chat_template.jinja";
const CHATS: &str = "data.path=chats.jsonl data.validation=chats.jsonl model.context=96";
const GOOD: &str = r#"{"prompt": "a", "completion": "b"}"#;

/// The tiny Llama with this template, and the conversations.
fn with_template(template: &str) -> Inputs {
    let inputs = Inputs::cases("lm");
    let recordings = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/conversations");
    copy_folder(&recordings, &inputs.path("."));
    inputs.write(TEMPLATE, inputs.read(template));
    inputs
}

fn recorded(inputs: &Inputs, name: &str) -> f64 {
    inputs.read_json("recorded.json")[name].as_f64().unwrap()
}

fn device_name(device: &Device) -> String {
    if *device == Device::flex() { "cpu".into() } else { gpu_name() }
}

fn load(inputs: &Inputs, file: &str, settings: &str, context: usize) -> Loaded<Windows> {
    let mut given: toml::Table = settings.parse().unwrap();
    for (key, path) in [("path", file), ("tokenizer", "models/llama")] {
        given.insert(key.into(), inputs.path(path).to_str().unwrap().into());
    }
    let kind = Section::read(given, |section| Text::default().read_settings(section)).value;
    kind.load_for(&DataRequest::new(&Device::flex(), Some(context), 1)).unwrap()
}

/// The text of each answer in a window, with all that it attends to.
fn answers_in(loaded: &Loaded<Windows>, set: &Windows, window: usize) -> Vec<Value> {
    let batch = set.batch(&[window], &Device::flex());
    let [inputs, targets, positions] = [batch.inputs, batch.targets, batch.positions.unwrap()]
        .map(|tensor| tensor.try_into_vec_as::<i32>().unwrap());
    let text = |tokens: &[i32]| {
        let tokens = Vec::from_iter(tokens.iter().map(|&token| token as u32));
        loaded.tokenizer.as_ref().unwrap().decode(&tokens).unwrap()
    };
    let mut answers = Vec::new();
    let mut at = 0;
    for run in targets.chunk_by(|&a, &b| (a == Sequences::IGNORED) == (b == Sequences::IGNORED)) {
        if run[0] != Sequences::IGNORED {
            let asked = text(&inputs[at - positions[at] as usize..=at]);
            answers.push(json!({"asked": asked, "answer": text(run)}));
        }
        at += run.len();
    }
    answers
}

fn packed_conversations_have_the_loss_that_each_has_alone(device: &Device) {
    let inputs = with_template("turns.jinja");
    assert!(load(&inputs, "chats.jsonl", "validation = 0", 96).train.examples() < 12);
    assert!(load(&inputs, "pairs.jsonl", "validation = 0", 32).train.examples() < 9);
    let gpt = "model.init=models/gpt2-other-names data.tokenizer=models/llama model.context=32";
    for (settings, expected) in [
        (CHATS.into(), "answers"),
        (CHATS.replace("jsonl", "parquet").replace("96", "51"), "answers"),
        (format!("{CHATS} data.loss_on=all"), "all"),
        (format!("{gpt} data.path=pairs.jsonl data.validation=pairs.parquet"), "pairs_under_gpt"),
    ] {
        let trained = inputs.train(&format!("{settings} --device {}", device_name(device)));
        trained.assert_loss(recorded(&inputs, expected));
        assert!(!trained.remarks.contains("cut"), "{}", trained.remarks);
    }
}

fn unequal_nodes_and_micro_batches_take_the_step_of_one_large_batch(device: &Device) {
    let inputs = with_template("turns.jinja");
    let windows = load(&inputs, "chats.jsonl", "validation = 0", 96).train.examples();
    let step =
        format!("{CHATS} optimizer.kind=sgd optimizer.lr=0.5 --device {}", device_name(device));
    for shares in [
        format!("nodes={windows} data.batch_size=1"),
        format!("nodes=1 data.batch_size={windows} data.micro_batches={windows}"),
        "nodes=3 data.client=user data.batch_size=8 data.micro_batches=4".into(),
    ] {
        inputs.train(&format!("{step} {shares}")).assert_loss(recorded(&inputs, "after_a_step"));
    }
}

fn what_is_cut_for_length_is_counted(_: &Device) {
    let inputs = with_template("turns.jinja");
    let trained = inputs.train(&CHATS.replace("96", "20"));
    trained.assert_loss(recorded(&inputs, "cut"));
    let cut = recorded(&inputs, "cut_conversations");
    trained.assert_says(&[&format!("{cut} of 24 conversations were cut"), "left out"]);
    inputs.assert_refused(
        &CHATS.replace("96", "4"),
        &["chats.jsonl", "no answer", "`model.context`"],
    );
}

fn padding_is_no_part_of_the_experts_load_or_balancing_loss(_: &Device) {
    let inputs = with_template("turns.jinja");
    inputs.write("one.jsonl", GOOD);
    inputs.write(
        "mixture.toml",
        r#"nodes = 1
        steps = 2
        device = "cpu"
        model = { kind = "mixtral", width = 16, experts = 4, balance_loss = 1.0 }
        data = { path = "one.jsonl", validation = "pairs.jsonl", tokenizer = "models/llama", batch_size = 1 }"#,
    );
    let figures = |context: usize| {
        let summary = inputs.json(&format!("train mixture.toml model.context={context}"));
        let metrics = &summary["metrics"];
        [&summary["train_loss"], &metrics["expert_load_max"], &metrics["expert_load_min"]]
            .map(|figure| figure.as_f64().unwrap())
    };
    assert_close("figures", &figures(20), &figures(200), 1e-5);
}

fn reasoning_and_tools_are_written_as_python_writes_them(_: &Device) {
    let inputs = with_template("reasoning.jinja");
    for file in ["reasoning.jsonl", "reasoning.parquet"] {
        let loaded = load(&inputs, file, "validation = 0", 1024);
        let answers = answers_in(&loaded, &loaded.train, 0);
        assert_eq!(Value::from(answers), inputs.read_json("recorded.json")["reasoning"], "{file}");
    }
}

fn a_system_message_stays_where_the_template_drops_it_after_an_answer(_: &Device) {
    let inputs = with_template("turns.jinja");
    let as_mistrals = "{% for it in messages[1:] %}{% if it.role == 'assistant' %}{{ it.content }}</s>\
        {% else %}[{{ messages[0].content if loop.last }}{{ it.content }}]{% endif %}{% endfor %}";
    inputs.write(TEMPLATE, as_mistrals);
    let turns = [
        ["system", "Rhyme: "],
        ["user", "cat"],
        ["assistant", "mat"],
        ["user", "dog"],
        ["assistant", "log"],
    ];
    let messages = turns.map(|[role, content]| json!({"role": role, "content": content}));
    inputs.write("rhymes.jsonl", json!({"messages": messages}).to_string());
    let loaded = load(&inputs, "rhymes.jsonl", "validation = 0", 64);
    let expected = [
        json!({"asked": "[Rhyme: cat]", "answer": "mat</s>"}),
        json!({"asked": "[cat]mat</s>[Rhyme: dog]", "answer": "log</s>"}),
    ];
    assert_eq!(answers_in(&loaded, &loaded.train, 0), expected);
}

fn a_window_has_one_clients_conversations_and_none_is_in_both_sets(_: &Device) {
    let inputs = with_template("turns.jinja");
    let record = |number: usize| json!({"site": number % 3, "prompt": number.to_string(), "completion": (number % 3).to_string()});
    inputs.write("sites.jsonl", String::from_iter((0..30).map(|it| format!("{}\n", record(it)))));
    let loaded = load(&inputs, "sites.jsonl", "client = 'site'\nvalidation = 0.2", 64);
    let questions_in = |set: &Windows| {
        let mut questions = Vec::new();
        for window in 0..set.examples() {
            for answer in answers_in(&loaded, set, window) {
                assert_eq!(answer["answer"], format!("{}<|eot|>\n", set.client(window).unwrap()));
                questions.push(answer["asked"].to_string());
            }
        }
        questions
    };
    let trained_on = questions_in(&loaded.train);
    let held_out = questions_in(loaded.validation.as_ref().unwrap());
    assert_eq!([trained_on.len(), held_out.len()], [24, 6]);
    assert!(held_out.iter().all(|question| !trained_on.contains(question)));
}

fn a_record_with_text_too_is_text_unless_answers_are_asked_for(_: &Device) {
    let inputs = with_template("turns.jinja");
    let chats = inputs.text("chats.jsonl");
    inputs.write(
        "chats.jsonl",
        chats.replace("{\"user\"", "{\"text\": \"the cat sat on a mat\", \"user\""),
    );
    inputs.train(CHATS).assert_says(&["has conversations too", "`data.loss_on`"]);
    let expected = recorded(&inputs, "answers");
    inputs.train(&format!("{CHATS} data.loss_on=answers")).assert_loss(expected);
    inputs.write("chats.jsonl", chats.replace("\"messages\"", "\"turns\""));
    inputs.train(&format!("{CHATS} data.field=turns")).assert_loss(expected);
    inputs.assert_refused("data.loss_on=answers", &["`data.loss_on`", "only for conversations"]);
}

fn a_record_whose_text_is_null_is_a_conversation(_: &Device) {
    let inputs = with_template("turns.jinja");
    let answers = |record: &str| {
        inputs.write("null.jsonl", format!("{record}\n"));
        let loaded = load(&inputs, "null.jsonl", "validation = 0.0", 96);
        answers_in(&loaded, &loaded.train, 0)
    };
    assert_eq!(answers(&GOOD.replace('{', r#"{"text": null, "#)), answers(GOOD));
}

fn a_malformed_conversation_is_refused_with_its_line(_: &Device) {
    let inputs = with_template("turns.jinja");
    let after_a_question = |message: &str| {
        format!(r#"{{"messages": [{{"role": "user", "content": "a"}}, {message}]}}"#)
    };
    for (record, cause) in [
        (r#"{"messages": "hello"}"#.into(), "no list of messages"),
        (r#"{"messages": []}"#.into(), "has no messages"),
        (r#"{"prompt": "a"}"#.into(), "`completion`"),
        (r#"{"prompt": "a", "completion": 7}"#.into(), "neither text nor messages"),
        (r#"{"messages": [{"role": "#.into(), "not a whole JSON object"),
        (after_a_question(r#"{"from": "gpt", "value": "b"}"#), "message 2 has no `role`"),
        (after_a_question(r#""b""#), "message 2 has no `role`"),
        (after_a_question(r#"{"role": "Assistant", "content": "b"}"#), "the role `Assistant`"),
        (after_a_question(r#"{"role": "assistant"}"#), "message 2 has no `content`"),
        (after_a_question(r#"{"role": "assistant", "content": [{"image": 1}]}"#), "not text"),
        (after_a_question(r#"{"role": "user", "content": "b"}"#), "no answer"),
        (after_a_question(r#"{"role": "assistant", "content": "b", "weight": 0}"#), "no answer"),
        (after_a_question(r#"{"role": "assistant", "content": "b", "weight": 0.5}"#), "`weight`"),
    ] {
        inputs.write("chats.jsonl", format!("{GOOD}\n\n{record}\n{GOOD}\n"));
        inputs.assert_refused(CHATS, &["chats.jsonl", "line 3", cause]);
    }
    inputs.assert_refused("data.path=reasoning.parquet", &["row 2", "This model has no tools"]);
}

fn a_template_that_fails_or_loops_is_refused_with_its_line(_: &Device) {
    let inputs = with_template("turns.jinja");
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    let rewriting = "{% for it in messages %}{{ it.content }}{{ loop.length }}{% endfor %}";
    for (template, causes) in [
        ("{% for %}", &[TEMPLATE, "its line 2", "syntax error"][..]),
        ("{{ messages.no.such }}", &["chats.jsonl: line 1", TEMPLATE, "its line 2", "undefined"]),
        (endless, &["chats.jsonl: line 1", "loops at its line 2"]),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", &["its line 2", "recursion"]),
        ("the same for all", &["chats.jsonl: line 1", "writes no answer"]),
        (rewriting, &["chats.jsonl: line 1", "cannot be found"]),
    ] {
        inputs.write(TEMPLATE, format!("{{# first #}}\n{template}"));
        inputs.assert_refused(CHATS, causes);
    }
    std::fs::remove_file(inputs.path(TEMPLATE)).unwrap();
    inputs.assert_refused(CHATS, &["`data.tokenizer`", "no chat template"]);
}

/// What a template writes that is only this.
fn rendered(template: &str) -> String {
    let inputs = with_template("turns.jinja");
    inputs.write(TEMPLATE, template);
    let tokenizer = Tokenizer::read(&inputs.path("models/llama"), None).unwrap();
    tokenizer.chat_template().unwrap().prompt("a").unwrap()
}

fn tojson_takes_the_options_of_json_dumps(_: &Device) {
    for (options, expected) in [
        ("", r#"{"b": [1, null, {}], "a": "é😀"}"#),
        ("sort_keys=true, separators=(',', ':')", r#"{"a":"é😀","b":[1,null,{}]}"#),
        ("ensure_ascii=true", r#"{"b": [1, null, {}], "a": "\u00e9\ud83d\ude00"}"#),
        ("indent=1", "{\n \"b\": [\n  1,\n  null,\n  {}\n ],\n \"a\": \"é😀\"\n}"),
    ] {
        let value = "{'b': [1, none, {}], 'a': 'é😀'}";
        assert_eq!(rendered(&format!("{{{{ {value} | tojson({options}) }}}}")), expected);
    }
}

fn a_template_can_fill_neither_the_memory_nor_the_stack(_: &Device) {
    let inputs = with_template("turns.jinja");
    let in_loop = |start: &str, next: &str| {
        format!(
            "{{% set ns = namespace(x={start}) %}}{{% for _ in range(99999) %}}\
             {{%- set ns.x = {next} -%}}{{% endfor %}}{{{{ ns.x }}}}"
        )
    };
    // Long texts reach the bound in few turns.
    let list = "['a' * 100000]";
    let [large, deep] = ["builds a value of more than", "nests a value more than"];
    for (template, cause) in [
        (in_loop(list, "ns.x + ns.x"), large),
        (in_loop(list, "[ns.x, ns.x]"), large),
        (in_loop("'ab'", "ns.x ~ ns.x"), "past the limit"),
        (in_loop("1", "[ns.x]"), deep),
        (in_loop("1", "{'a': ns.x}"), deep),
        (in_loop("1", "ns"), deep),
        (format!("{{% macro f(x) %}}{{{{ f(x + x) }}}}{{% endmacro %}}{{{{ f({list}) }}}}"), large),
        (
            format!("{{% for x in [{list}] recursive %}}{{{{ loop([x + x]) }}}}{{% endfor %}}"),
            large,
        ),
    ] {
        inputs.write(TEMPLATE, format!("{{# first #}}\n{template}"));
        inputs.assert_refused(CHATS, &["its line 2", cause]);
    }
    assert_eq!(rendered(&in_loop("[1, 2]", "ns.x[0:]").replace("99999", "20000")), "[1, 2]");
}

fn checking_its_values_leaves_a_templates_text_as_it_is(_: &Device) {
    let template = r#"
        {%- set a, (b, c) = "%} {% set", (1, {'k': {'l': 2}}) -%} {# {% set no = 1 %} #}
        {% set ns = namespace(pair=(1, 2)) %}
        {% set ns.pair = ns.pair + (3,) %}
        {% macro f(x, y=[1, 'a,b'], z=none) -%} {{ x }}{{ y[1] }} {%- endmacro %}
        {% set block | replace('a', 'b') %}a{% endset %}
        {% with d = 4, e = f(5) %}{{ a }}|{{ c.k.l }}|{{ ns.pair }}|{{ block }}|{{ d }}|{{ e }}{% endwith %}
        {{- {'a': {'b': '{% set x = 1 %}'}}.a.b }}{% raw %}{% set y = 2 %}{% endraw %}"#;
    let expected = "%} {% set|2|(1, 2, 3)|b|4|5a,b{% set x = 1 %}{% set y = 2 %}";
    assert_eq!(rendered(template).trim_start(), expected);
}
