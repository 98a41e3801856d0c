"""Protein files."""

import os

import pytest

from seqjax.data import Protein, dataset_files, read_named_proteins, read_proteins

EXPECTED = [Protein("MKVLAAGW", "_hhhee__"), Protein("GGS", "___")]
FORMS = {
    "three states in a column": "<>\nM _\nK h\nV h\nL h\nA e\nA e\nG c\nW _\n<>\nG _\nG _\nS _\n",
    "eight states in a column": "<>\nM -\nK G\nV H\nL I\nA E\nA B\nG T\nW S\n<>\nG C\nG L\nS P\n",
    "three lines a record": ">a\nMKVLAAGW\nCHHHEECC\n>b\nGGS\nCCC\n",
    "wrapped": "; a note\n>a\nmkvla\nagw*\n-GHIE\nBTS\n\n>b\nGG\nS\n~~~",
    "two records of one name": ">a\nMKVLAAGW\n>a\nLHHHEELL\n>b\nGGS\n>b_ss\nLLL\n",
    "the PDB's": ">1A:A:sequence\nMKVLA\nAGW\n>1A:A:secstr\n GHIE\nBT \n>1A:A:disorder\nX----\n---\n"
    ">1A:B:sequence\nGGS\n>1A:B:secstr\n   \n",
    "the PDB's, trimmed": ">1A:A:sequence\nMKVLAAGW\n>1A:A:secstr\n GHIEB\n"
    ">1A:B:sequence\nGGS\n>1A:B:secstr\n\n",
    "a table": 'id,Seq,sst8\n"a, b",MKVLAAGW,CGHIEBTS\n,,\nc,GGS,CCC\n',
    "joined tables under a title": "sep=,\nMy proteins\n\nseq,ss\nMKVLAAGW,CHHHEECC\nseq,ss\nGGS,CCC",
    "a table with semicolons": "input;dssp3\nMKVLAAGW;CHHHEECC\nGGS;CCC",
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_proteins(form, line_end, tmp_path):
    (tmp_path / "p").write_text(FORMS[form], encoding="utf-8-sig", newline=line_end)
    assert read_proteins(tmp_path / "p") == EXPECTED


def test_fasta_may_have_no_structures(tmp_path):
    (tmp_path / "p").write_text(">a, its structure\nMKVLAAGWMKVLAAGW\nHHHHHH\n>b\nGGS\n>b\nGGS\n")
    assert read_named_proteins(tmp_path / "p") == [
        ("a, its structure", Protein("MKVLAAGWMKVLAAGWHHHHHH", "")),
        *[("b", Protein("GGS", ""))] * 2,
    ]


def test_a_file_as_people_save_it(tmp_path):
    (tmp_path / "p").write_bytes(
        "# note\r\n\r\n<>\r\nG _\r\nv\tE \r\nEND\r\n<>\r\nA h\r\n<>\r\nX C".encode("utf-8-sig")
    )
    assert read_proteins(tmp_path / "p") == [Protein("GV", "_e"), Protein("A", "h"), Protein("X", "_")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("<>\nG _\nV", "p, line 3: expected"),
        ("<>\nend", "p: .* got none"),
        (">a\nMKVLAAGW\nCHHHEEC\n", "line 1: .* 8 residues and 7 states"),
        (">a\nMKVLAAGW\nHHHEEE\n", "line 1: .* 8 residues and 6 states"),
        (">a\nMKV\nCHH\n>b\nMKV\n", "line 4: .* 3 residues and 0 states"),
        (">a\nMKV\n>a:secstr\nH?H\n", "line 1: .* got '[?]'"),
        (">a\nMK-V\n", "line 1: .* got '-'"),
        (">a\n>b\nMKV\n", "line 1: .* got none"),
        ("seq,ss\nMKV,CHH\nMKV\n", "line 3: .* 3 residues and 0 states"),
    ],
)
def test_a_bad_file_is_named(content, cause, tmp_path):
    (tmp_path / "p").write_text(content)
    with pytest.raises(ValueError, match=cause):
        read_proteins(tmp_path / "p")


@pytest.mark.skipif(not os.environ.get("SEQJAX_DATA_DIR"), reason="needs the proteins in SEQJAX_DATA_DIR")
def test_always_coil_scores_as_published():
    training, test = map(read_proteins, dataset_files("qian-sejnowski").values())
    structures = ["".join(p.structure for p in part) for part in (training, test)]
    assert (len(training), len(test), *map(len, structures)) == (111, 17, 18_105, 3_520)
    assert round(100 * structures[1].count("_") / 3_520, 1) == 54.6
