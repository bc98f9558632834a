"""How English says what it writes in short: numbers, dates, amounts, codes and abbreviations."""
