"""Operations whose derivatives users write."""
