import html
from html.entities import html5

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamlogit.serde.mail.html_text import extract_text


def extract_visible_text(markup):
    return extract_text(markup)[0]


def extract_words(markup):
    return " ".join(extract_visible_text(markup.encode()).decode().split())


@pytest.mark.parametrize(
    "markup",
    [
        "fr<!-- a > b -->ee",
        "fr<!-->ee",
        "fr<!-- x --!>ee",
        "<!DOCTYPE html><?xml x?>free",
        "f<b>r</B><made-up>e<wbr/>e",
        "fr<a title='a > b' href=\"'>\">ee",
        "&#102;&#x72;&#X65&#0000101;",
        "<STYLE>p { color: red }</Style >free<script>if (a<b) x()</script>",
        "<title>hello</title>free",
        'fr<span style="color:red; DISPLAY : None!important">x<span>y</span>z</span>ee',
        "fr<div hidden>x<div>y</div><p>z</div>ee",
        "fr<i style=visibility:hidden>x</i>ee",
        "fr<i style='opacity:0.0'>x</i>ee",
        "fr<i style='font-size:0px'>x</i>ee",
        "<i style='opacity:0.5;font-size:0.9em'>free</i>",
        "<td style='font-size:0'><div style='font-size:14px'>free</div></td>",
        "<img style='display:none'>free</img>",
        "<p hidden><p>free",
        "<p class=hidden title='display:none'>free</p>",
    ],
)
def test_markup_and_hidden_text_do_not_split_a_word(markup):
    assert extract_words(markup) == "free"


@pytest.mark.parametrize(
    "markup",
    [
        '<p style="color:#fff">hidden</p>',
        "<font color=WHITE><b>hidden</b></font>",
        '<font color="fefefe">hidden</font>',
        '<i style="color: rgb(250, 255, 250)">hidden</i>',
        '<i style="color:rgba(0,0,0,0)">hidden</i>',
        '<i style="color:transparent">hidden</i>',
        "<td bgcolor=navy><font color=#000080>hidden</font></td>",
        '<div style="background:#000">hidden</div>',
        '<i style="font-size:1px">hidden</i>',
        '<i style="font:0/0 a">hidden</i>',
        '<div style="max-height:0;overflow:hidden">hidden</div>',
        '<div style="position:absolute;left:-9999px">hidden</div>',
        '<style>.x{display:none}</style><p class="a X">hidden</p>',
        "<p id=x>hidden</p><style><!-- /* } */ b, div > #x { color: snow } --></style>",
        "<style>@import 'a';@media print{i{color:red}} u{opacity:0}</style><u>hidden</u>",
        "<div hidden><i style='display:block'>hidden</i></div>",
    ],
)
def test_hidden_text_is_separated(markup):
    visible, hidden = extract_text(f"{markup}free".encode())
    assert (visible.strip(), hidden.strip()) == (b"free", b"hidden")


@pytest.mark.parametrize(
    "markup",
    [
        "<body bgcolor=black text=white>free</body>",
        "<td background=a.png bgcolor=white><font color=white>free</font></td>",
        '<p style="background:#fff url(a.png);color:#fff">free</p>',
        '<p style="color:#fff"><a href=x>free</a></p>',
        '<p style="color:#fff"><i style="color:#333">free</i></p>',
        '<p style="height:0;font-size:1.2em">free</p>',
        "<style>.x{color:#fff}.y{background:blue}</style><p class='x y'>free</p>",
        "<style>.x{display:none}.x{display:block}</style><p class=x>free</p>",
        "<style>.x{display:none}</style><p class=x style=display:block>free</p>",
        "<style>@media print{p{display:none}} p:hover{opacity:0}</style><p>free</p>",
        "<div>" * 1000 + "free",
    ],
    ids=lambda markup: markup[:60],
)
def test_readable_text_is_visible(markup):
    assert extract_words(markup) == "free"


def test_block_tags_separate_words():
    assert extract_words("a<br>b<P>c</p>d<td>e</td><td>f") == "a b c d e f"


def test_invalid_markup_is_literal_text():
    text = "1 < 2 <3 AT&T &# &#x; &unknown; &"
    assert extract_words(text) == text


def test_every_named_entity_is_decoded():
    for name, text in html5.items():
        assert extract_visible_text(f"&{name}!".encode()).decode() == text[0] + "!"


@given(st.text(st.characters(codec="utf-8")))
def test_escaped_text_round_trips(text):
    assert (
        extract_visible_text(html.escape(text).encode("ascii", "xmlcharrefreplace")).decode()
        == text
    )


FRAGMENTS = "< > </ <! -- <p <style <i hidden style= ' \" font-size: 0 & &# x 99999999 ; lt é ="


@given(st.lists(st.sampled_from([*FRAGMENTS.split(), " ", "\0"]), max_size=30))
def test_output_is_valid_utf8_and_no_longer_than_input(fragments):
    markup = "".join(fragments).encode()
    assert len(extract_visible_text(markup).decode().encode()) <= len(markup)
