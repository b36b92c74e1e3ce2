"""Texts in many scripts, and with what tokenizers tend to get wrong."""

QUERIES = [
    "What is the capital of France?",
    "how do bees make honey",
    "Où est le café le plus célèbre ?",
    "Какая река самая длинная?",
    "한국의 수도는 어디입니까?",
    "日本で一番高い山は？",
    "भारत की राजधानी क्या है?",
    "ما هي عاصمة مصر؟",
]
DOCUMENTS = [
    "Paris is the capital and the largest city of France.",
    "Lyon is a city in France that is known for its food.",
    "Bees gather nectar from flowers, and turn it into honey in their hive.",
    "A virtual machine runs an operating system on emulated hardware.",
    "Le café de Flore, à Saint-Germain-des-Prés, est très célèbre. Œuvre naïve, GARÇON!",
    "Die Straße führt über die Brücke nach Köln. İstanbul'da ılık bir gün. Łódź, Ærø.",
    "Hà Nội là thủ đô của Việt Nam, nằm bên sông Hồng.",
    "Волга — самая длинная река в Европе. Ёлка стоит у ручья, и ещё йод.",
    "Η Αθήνα είναι η πρωτεύουσα της Ελλάδας. ΟΔΥΣΣΕΥΣ, προϊόν.",
    "北京是中国的首都，有三千多年的历史。",
    "富士山は日本で一番高い山です。ガラスのコップでビールをどうぞ。",
    "서울은 대한민국의 수도이며 가장 큰 도시입니다.",
    "القاهرة هي عاصمة مصر وأكبر مدنها. السَّلَامُ عَلَيْكُمْ",
    "ירושלים היא עיר עתיקה. שָׁלוֹם",
    "नई दिल्ली भारत की राजधानी है। यहाँ बहुत से लोग रहते हैं।",
    "কলকাতা ভারতের একটি বড় শহর। சென்னை தமிழ்நாட்டின் தலைநகரம்.",
    "กรุงเทพมหานครเป็นเมืองหลวงของประเทศไทย น้ำ",
    "Great job 👍🏽 the family 👨‍👩‍👧 loves ❤️ it 🇫🇷🎉",
    "tabs\tand\r\nlines\n\n  no\u00a0break\u2003em\u3000wide zero\u200bwidth soft\u00adhyphen end",
    "form\x0cfeed next\x85line bell\x07 bom\ufeff bad\ufffd line\u2028separator",
    "cafe\u0301 ﬁne ＦＵＬＬ ① x² ½ ™ “quoted” … snake_case ▁mark $5+3=8 a@b.c",
    "a [SEP] b [MASK] c </s> d <unk> e [sep]",
    "x" * 101 + " " + "ab" * 50 + " pneumonoultramicroscopicsilicovolcanoconiosis",
    "",
]
# Each is longer than any of the models' contexts.
LONG = [" ".join(DOCUMENTS[:4] * 12), " ".join(DOCUMENTS[4:17] * 3)]
