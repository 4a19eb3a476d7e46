"""A translated Go template renders the prompt that Ollama renders."""

from datetime import date, timedelta

import pytest

from tokentiming.checkpoints.ollama.go_template import GoTemplateError, translate_go_template
from tokentiming.checkpoints.templates import render_chat

TURNS = [("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("user", "d")]
CHAT = [{"role": role, "content": content} for role, content in TURNS]
CASES = [
    ("{{ .Prompt }}", "abc\n\nd"),
    ("{{ if .System }}<{{ .System }}>{{ end }}[{{ .Prompt }}]{{ .Response }};", "<S>[a]b;[c\n\nd]"),
    (
        "{{ .System }}:{{ range .Messages }} {{ .Role }}={{ .Content }}{{ end }}",
        "S: system=S user=a assistant=b user=c\n\nd",
    ),
    (
        'x \n{{- /* }} */ -}} \n{{ len .Messages }} {{ "}}\\n" }}{{ `\\n` }} {% é #}',
        "x4 }}\n\\n {% é #}",
    ),
    (
        "{{ range $i, $m := .Messages }}{{ if eq (len (slice $.Messages $i)) 1 }}"
        "{{ $i }}{{ $m.Role }}{{ end }}{{ end }}",
        "3user",
    ),
    (
        '{{ $n := -1 }}{{ range $i, $_ := .Messages }}{{ if eq .Role "tool" "assistant" }}'
        "{{ $n = $i }}{{ end }}{{ end }}{{ $n }}",
        "2",
    ),
    ("{{ $x := 1 }}{{ if .Messages }}{{ $x := 2 }}{{ $x }}{{ end }}{{ $x }}", "21"),
    (
        '{{ range $m := .Messages }}{{ if eq $m.Role "system" }}{{ continue }}'
        '{{ else if ne .Role "user" }}{{ break }}{{ else }}{{ .Content }}{{ end }}{{ end }}',
        "a",
    ),
    ("{{ with index .Messages 1 }}{{ .Content }}{{ end }}{{ (index .Messages 2).Content }}", "ab"),
    ("{{ with .Tools }}{{ json . }}{{ else }}{{ .System }}{{ end }}{{ .Messages | len }}", "S4"),
    ('{{ or .Response "x" }}{{ and .Messages (not .Tools) (gt 2 1) (le 1 1) "y" }}', "xy"),
    ('{{ print .System "/" (len .Messages) }}', "S/4"),
]


@pytest.mark.parametrize(("source", "expected"), CASES)
def test_translation_renders_like_go(source, expected):
    assert render_chat(translate_go_template(source), CHAT, {}) == expected


def test_thinking_fields_follow_the_template_variables():
    template = translate_go_template(
        "{{ if and $.IsThinkSet $.Think }}on {{ .ThinkLevel }}{{ end }}"
        "{{ range .Messages }}{{ .Thinking }}{{ end }}"
    )
    chat = [{"role": "assistant", "content": "", "reasoning_content": "!"}]
    assert render_chat(template, chat, {"reasoning_effort": "low"}) == "on low!"
    assert render_chat(template, chat, {"enable_thinking": False}) == "!"


def test_date_functions_give_consecutive_days():
    template = translate_go_template("{{ currentDate }} {{ yesterdayDate }}")
    today, yesterday = map(date.fromisoformat, render_chat(template, CHAT[:1], {}).split())
    assert today - yesterday == timedelta(days=1)


@pytest.mark.parametrize(
    "source",
    [
        "{{ if .Prompt }}",
        "{{ end }}",
        "{{ else }}",
        "{{ $undeclared }}",
        "{{ (len .Prompt }}",
        "{{ len .Prompt) }}",
        "{{ .Prompt",
        '{{ define "x" }}{{ end }}',
    ],
)
def test_malformed_or_unsupported_syntax_raises(source):
    with pytest.raises(GoTemplateError):
        translate_go_template(source)
