import csv
from collections import defaultdict
from statistics import fmean

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score import rouge_scorer

import fw


def metric(name, **options):
    return fw.build("metric", {"name": name, **options})


def read(path, **options):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, **options))


def test_official_e2e_scores(real_data):
    references = defaultdict(list)
    for row in read(real_data / "e2e/testset_w_refs.csv"):
        references[row["mr"]].append(row["ref"])
    groups = list(references.values())
    tgen = [row["output"] for row in read(real_data / "metric-oracles/tgen.tsv", delimiter="\t")]
    assert metric("bleu", lowercase=True)(tgen, groups) == pytest.approx(65.93, abs=0.01)
    assert metric("cider")(tgen, groups) == pytest.approx(2.2338, abs=0.001)
    tnt = read(real_data / "metric-oracles/Primary-Sys1.segscores.tsv", delimiter="\t")
    official = fmean(float(row["CIDEr"]) for row in tnt)
    assert metric("cider")([row["sys_out"] for row in tnt], groups) == pytest.approx(
        official, abs=0.001
    )


def test_bleu_in_closed_form():
    bleu = metric("bleu", max_order=2)
    # Every unigram and two of three bigrams match; the closest references have 4 + 2 words, not 5.
    score = bleu(["a b c", "x y"], [["a b d c"], ["x y", "x y z z z"]])
    assert score == pytest.approx(100 * (2 / 3) ** 0.5 * 2.718281828 ** (1 - 6 / 5))
    assert (
        bleu(["A b"], [["a b"]])
        < 100
        == pytest.approx(metric("bleu", max_order=2, lowercase=True)(["A b"], [["a b"]]))
    )


def test_a_missing_reference_is_not_an_empty_one():
    bleu = metric("bleu", max_order=1)
    assert bleu(["a", "b"], [["a x x x"], ["b", "b"]]) == pytest.approx(
        100 * 2.718281828 ** (1 - 5 / 2)
    )


@given(st.lists(st.lists(st.sampled_from("abc"), max_size=7).map(" ".join), min_size=2, max_size=6))
def test_self_bleu_equals_sentence_bleu_against_the_others(texts):
    scorer = sacrebleu.BLEU(smooth_method="floor", smooth_value=0.1, effective_order=True)
    expected = fmean(
        scorer.sentence_score(t, texts[:n] + texts[n + 1 :]).score for n, t in enumerate(texts)
    )
    assert metric("self_bleu")(texts, [[]] * len(texts)) == pytest.approx(expected)


def test_overlap_metrics_in_closed_form():
    assert metric("token_f1")(["i like the dogs"], [["no", "i like cats too !"]]) == pytest.approx(
        400 / 7
    )
    assert metric("token_f1")(["", "Same."], [["x"], ["same"]]) == 50
    predictions, references = ["The  cat", "a D.o.g!"], [["no", "The cat"], ["dog"]]
    assert metric("exact_match")(predictions, references) == 50
    assert metric("exact_match", normalize=True)(predictions, references) == 100
    # Stemmed, the longest common subsequence is "cat sat": precision 2/3, recall 2/4.
    assert metric("rouge")(["the cats sat"], [["no", "a cat sat down"]]) == pytest.approx(400 / 7)
    both = metric("rouge", variants=["rouge1", "rouge2"])(["the cats sat"], [["a cat sat down"]])
    assert both == pytest.approx(100 * (4 / 7 + 2 / 5) / 2)


ENGLISH = st.lists(
    st.sampled_from(["The", "cats", "cat's", "ran", "3.5", "£20", "a_b", "“no”", "—", "½", "5."]),
    min_size=1,
).map(lambda words: " ".join(["so", *words]))


@given(ENGLISH, ENGLISH)
def test_english_scores_are_those_of_the_libraries(text, reference):
    expected = rouge_scorer.RougeScorer(["rougeL"], True).score(reference, text)["rougeL"].fmeasure
    assert metric("rouge")([text], [[reference]]) == 100 * expected
    assert (
        metric("bleu")([text], [[reference]]) == sacrebleu.corpus_bleu([text], [[reference]]).score
    )


def test_bleu_of_chinese_is_that_of_sacrebleus_tokenizer_for_it():
    texts = ["今天天气很好。“我们”去公园。", "他用iPhone 15拍了3.5个小时"]
    references = ["今天天气真好。“我们”去公园吧。", "他用iPhone 14拍了3.5个小时。"]
    expected = sacrebleu.corpus_bleu(texts, [references], tokenize="zh").score
    assert 30 < metric("bleu")(texts, [[each] for each in references]) == expected


@pytest.mark.parametrize("name", ["rouge", "token_f1", "bleu", "cider", "self_bleu"])
@pytest.mark.parametrize(
    ("words", "space"),
    [
        ("кошка съела три рыбы вчера дома", " "),
        ("Bär Bör Bür Bér Bèr Bàr", " "),
        ("कि की का के को कु", " "),
        ("今 天 气 很 好 吗", ""),
        ("ね こ が ス キ だ", ""),
        ("กิ กี น ข ว ดี", ""),
    ],
)
def test_any_script_scores_as_english_words_in_the_same_places_do(name, words, space):
    def score(vocabulary, between):
        rows = [[0, 1, 2, 3, 4], [5, 4, 3, 2], [0, 1, 2, 3, 5], [5, 4, 3, 1, 0]]
        texts = [between.join(vocabulary[n] for n in row) for row in rows]
        return metric(name)(texts[:2], [[each] for each in texts[2:]])

    assert 0 < score(words.split(), space) == pytest.approx(score("bcdefg", " "))


def test_normalizing_drops_the_punctuation_of_other_scripts():
    texts, references = ["北京。", "«Да»", "“yes”"], [["北 京"], ["да"], ["yes"]]
    assert metric("exact_match", normalize=True)(texts, references) == pytest.approx(200 / 3)


def test_cider_is_ten_for_perfect_distinct_outputs():
    texts = ["a b c d", "e f g h"]
    assert metric("cider")(texts, [[text] for text in texts]) == pytest.approx(10)


@pytest.mark.parametrize("name", ["bleu", "rouge", "cider", "exact_match", "token_f1"])
@pytest.mark.parametrize("references", [["ab", "cd"], [["ab"]], [["ab"], []]])
def test_misaligned_references_are_refused(name, references):
    with pytest.raises(fw.UserError, match="list"):
        metric(name)(["ab", "cd"], references)


@pytest.mark.parametrize("name", ["bleu", "exact_match", "rouge", "token_f1"])
def test_an_accent_counts_alike_whether_or_not_it_is_composed(name):
    composed, decomposed = "un caf\u00e9 au lait chaud", "un cafe\u0301 au lait chaud"
    assert fw.build("metric", name)([decomposed], [[composed]]) == pytest.approx(100)
