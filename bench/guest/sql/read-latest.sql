\set age random_zipfian(0, 9999, 1.0011)
SELECT * FROM records WHERE key = (SELECT max(key) FROM records) - :age;
